// Least digit first. A pass counts each tile's digits, scans the counts, and moves each tile.
#include "kernels/shared/radix_sort_cuda.cuh"
#include "kernels/shared/scan_cuda.cuh"

namespace jagged::cuda {
namespace {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kItems = 8, kTile = kItems * kBlockThreads, kWarps = kBlockThreads / kWarpSize;
static_assert(kDigits == kBlockThreads, "each thread looks after one digit");

template <class Key>
struct Pass {
  const Key* keys;
  Key* sorted_keys;
  Index rows, sorted_rows;
  int shift;
  unsigned mask;
  Index starts;  // [digit, tile]: a count at first, and after the scan a place in the result.

  JO_DEVICE unsigned digit(Key key) const { return static_cast<unsigned>(key >> shift) & mask; }
  JO_DEVICE int64_t first() const { return int64_t{blockIdx.x} * kTile; }
  JO_DEVICE int size() const {
    return static_cast<int>(lesser<int64_t>(kTile, sorted_rows.size - first()));
  }
  JO_DEVICE int64_t own_start() const { return int64_t{threadIdx.x} * gridDim.x + blockIdx.x; }
};

template <class Key>
__global__ void __launch_bounds__(kBlockThreads) count_digits(Pass<Key> pass) {
  __shared__ unsigned counts[kDigits];
  counts[threadIdx.x] = 0;
  __syncthreads();
  const int size = pass.size();
  JO_UNROLL
  for (int i = 0; i < kItems; ++i) {
    const int item = i * kBlockThreads + threadIdx.x;
    if (item < size) atomicAdd(&counts[pass.digit(pass.keys[pass.first() + item])], 1u);
  }
  __syncthreads();
  if (threadIdx.x <= pass.mask) pass.starts.set(pass.own_start(), counts[threadIdx.x]);
}

// How many earlier items of this warp have the same digit. A digit of kDigits marks no item.
JO_DEVICE unsigned rank_in_warp(unsigned digit, unsigned* counts) {
  const unsigned peers = __match_any_sync(kWholeWarp, digit);
  const int leader = __ffs(peers) - 1;
  unsigned earlier = 0;
  if (lane_index() == leader && digit < kDigits) earlier = atomicAdd(&counts[digit], __popc(peers));
  return __shfl_sync(kWholeWarp, earlier, leader) + __popc(peers & lanes_before());
}

// Sorts the tile in shared memory first, so that neighbouring threads write neighbouring places.
template <class Key>
__global__ void __launch_bounds__(kBlockThreads) move_tiles(Pass<Key> pass) {
  __shared__ unsigned counts[kWarps][kDigits];
  __shared__ int64_t shifts[kDigits];
  __shared__ uint16_t sorted_items[kTile];
  const int size = pass.size(), warp = warp_index(), warp_first = warp * kItems * kWarpSize;
  const Key* keys = pass.keys + pass.first();
  unsigned digits[kItems], ranks[kItems] = {};
  JO_UNROLL
  for (int i = 0; i < kItems; ++i) {
    const int item = warp_first + i * kWarpSize + lane_index();
    digits[i] = item < size ? pass.digit(keys[item]) : kDigits;
  }
  for (int w = 0; w < kWarps; ++w) counts[w][threadIdx.x] = 0;
  __syncthreads();
  JO_UNROLL
  for (int i = 0; i < kItems; ++i) {
    if (warp_first + i * kWarpSize < size) ranks[i] = rank_in_warp(digits[i], counts[warp]);
  }
  __syncthreads();

  unsigned total = 0;
  for (int w = 0; w < kWarps; ++w) total += counts[w][threadIdx.x];
  unsigned place = block_sum(total).before;
  shifts[threadIdx.x] = gridDim.x > 1 && total > 0 ? pass.starts[pass.own_start()] - place : 0;
  for (int w = 0; w < kWarps; ++w) {
    const unsigned count = counts[w][threadIdx.x];
    counts[w][threadIdx.x] = place;
    place += count;
  }
  __syncthreads();
  JO_UNROLL
  for (int i = 0; i < kItems; ++i) {
    const int item = warp_first + i * kWarpSize + lane_index();
    if (item < size) sorted_items[counts[warp][digits[i]] + ranks[i]] = item;
  }
  __syncthreads();

  for (int slot = threadIdx.x; slot < size; slot += kBlockThreads) {
    const int64_t from = pass.first() + sorted_items[slot];
    const Key key = pass.keys[from];
    const int64_t row = pass.rows.data ? pass.rows[from] : from;
    const int64_t to = shifts[pass.digit(key)] + slot;
    pass.sorted_keys[to] = key;
    pass.sorted_rows.set(to, row);
  }
}

void scan_in_place(Stream& stream, const Index& counts, int64_t size) {
  exclusive_scan(
      stream, size, [=] __device__(int64_t i) { return counts[i]; },
      [=] __device__(int64_t i, int64_t before) { counts.set(i, before); });
}

}  // namespace

template <class Key>
const Key* radix_sort(Stream& stream, const Key* keys, int bits, const Index& rows,
                      const Index& sorted_rows) {
  const int64_t count = sorted_rows.size, tiles = ceil_div(count, kTile);
  const int passes = greater(1, ceil_div(bits, kDigitBits)), digit_bits = ceil_div(bits, passes);
  const int64_t spare = passes > 1 ? count : 0;
  Key* const key_buffers[] = {stream.scratch<Key>(count), stream.scratch<Key>(spare)};
  const Index row_buffers[] = {sorted_rows,
                               stream.scratch_index(spare, sorted_rows.largest_value())};
  Pass<Key> pass{keys, nullptr, rows, {}, 0, 0, stream.scratch_index(kDigits * tiles + 1, count)};
  for (int left = passes - 1; left >= 0; --left) {
    pass.sorted_keys = key_buffers[left % 2];
    pass.sorted_rows = row_buffers[left % 2];
    pass.mask = (1u << lesser(digit_bits, bits - pass.shift)) - 1;
    if (tiles > 1) {
      stream.launch(count_digits<Key>, {tiles}, pass);
      scan_in_place(stream, pass.starts, (pass.mask + 1) * tiles);
    }
    stream.launch(move_tiles<Key>, {tiles}, pass);
    pass.keys = pass.sorted_keys;
    pass.rows = pass.sorted_rows;
    pass.shift += digit_bits;
  }
  return pass.keys;
}

template const uint32_t* radix_sort(Stream&, const uint32_t*, int, const Index&, const Index&);
template const uint64_t* radix_sort(Stream&, const uint64_t*, int, const Index&, const Index&);

}  // namespace jagged::cuda
