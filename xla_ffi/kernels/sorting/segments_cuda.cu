// A merge sort. Blocks sort equal tiles of positions in shared memory, which finishes most
// segments. Each later launch merges pairs of runs in those that span tiles, and leaves the rest.
#include "kernels/sorting/ordinal.h"
#include "kernels/sorting/segments_cuda.cuh"

namespace jagged::cuda {
namespace {

constexpr int kEach = 8, kTile = kEach * kBlockThreads, kCountedRun = 16;

// A segment's positions. It has a run in each tile that it touches.
struct Span {
  int64_t begin, end;

  JO_DEVICE int64_t first_tile() const { return begin / kTile; }
  JO_DEVICE int merges() const {
    return begin < end ? 64 - __clzll((end - 1) / kTile - first_tile()) : 0;
  }
};

// Merges go back and forth between two of each array, and end in the first.
template <class Key>
struct Runs {
  Pointer<Key> keys[2];
  Index rows[2];
  Pointer<Span> spans;  // [tile, 2]: its first segment, and its last if that is another.
};

template <class Key>
JO_DEVICE Key key_of(const Matrix& data, int64_t row) {
  const auto read = [&]<class T>(T) -> Key { return ordinal_of(data.as<T>()[row * data.stride]); };
  if constexpr (sizeof(Key) == 8) {
    return data.dtype == DType::kFloat64 ? read(double{}) : read(int64_t{});
  } else {
    if (data.dtype == DType::kFloat16) return read(Float16{});
    if (data.dtype == DType::kBFloat16) return read(BFloat16{});
    return data.dtype == DType::kFloat32 ? read(float{}) : read(int32_t{});
  }
}

// The first of the sorted keys low:high that goes after `key`. Ties keep the order of their runs.
template <class Key, class Position>
JO_DEVICE Position place_among(const Key* keys, Position low, Position high, Key key,
                               bool are_earlier) {
  while (low < high) {
    const Position middle = (low + high) >> 1;
    if (keys[middle] < key || (are_earlier && keys[middle] == key)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class Key>
__global__ void __launch_bounds__(kBlockThreads, 4)
    sort_tiles(Ordering ordering, Matrix data, Key flip, const JO_CONSTANT Runs<Key> runs) {
  auto* const keys = dynamic_shared<Key[kTile]>();  // Two of them.
  __shared__ uint16_t origins[2][kTile];
  __shared__ uint16_t lows[kTile], highs[kTile];  // Each position's segment, within the tile.
  __shared__ Span spans[2];
  const int64_t first = int64_t{blockIdx.x} * kTile;
  const int size = static_cast<int>(lesser<int64_t>(kTile, ordering.positions - first));
#pragma unroll 4
  for (int i = threadIdx.x; i < size; i += kBlockThreads) {
    keys[0][i] = key_of<Key>(data, ordering.row(first + i)) ^ flip;
  }
  const SegmentWindow window = block_window(ordering.offsets, first, first + size);
  int longest = 0;
  for (int i = threadIdx.x; i < size; i += kBlockThreads) {
    const int64_t segment = window.segment_of(first + i);
    Span span{first + i, first + i + 1};
    if (segment >= 0) span = {ordering.offsets[segment], ordering.offsets[segment + 1]};
    lows[i] = static_cast<uint16_t>(greater(span.begin, first) - first);
    highs[i] = static_cast<uint16_t>(lesser(span.end, first + size) - first);
    longest = greater(longest, highs[i] - lows[i]);
    if (i == 0) runs.spans[2 * blockIdx.x] = spans[0] = span;
    if (i == size - 1) runs.spans[2 * blockIdx.x + 1] = spans[1] = lows[i] > 0 ? span : Span{};

    const int low = i - (i - lows[i]) % kCountedRun,
              high = lesser<int>(low + kCountedRun, highs[i]);
    const Key key = keys[0][i];
    int place = low;
    for (int j = low; j < high; ++j) place += keys[0][j] < key || (keys[0][j] == key && j < i);
    keys[1][place] = key;
    origins[1][place] = static_cast<uint16_t>(i);
  }

  // A segment that is in order stays where it is, so its length tells which arrays hold it.
  for (int run = kCountedRun, from = 1; __syncthreads_or(run < longest); run *= 2, from ^= 1) {
    for (int i = threadIdx.x; i < size; i += kBlockThreads) {
      const int low = lows[i], high = highs[i];
      if (high - low <= run) continue;
      const int own = low + ((i - low) & -run), other = low + ((own - low) ^ run);
      const Key key = keys[from][i];
      const int place = lesser(own, other) + i - own - other +
                        place_among(keys[from], other, lesser(other + run, high), key, other < own);
      keys[from ^ 1][place] = key;
      origins[from ^ 1][place] = origins[from][i];
    }
  }

  for (int i = threadIdx.x; i < size; i += kBlockThreads) {
    const int from = (1 + __clz((highs[i] - lows[i] - 1) / kCountedRun)) % 2;
    const int merges = lows[i] == 0 ? spans[0].merges() : highs[i] == size ? spans[1].merges() : 0;
    runs.rows[merges % 2].set(first + i, ordering.row(first + origins[from][i]));
    if (merges > 0) runs.keys[merges % 2][first + i] = keys[from][i];
  }
}

// A block moves its tile's part of each segment that has more than `done` merges to go through.
template <class Key>
__global__ void __launch_bounds__(kBlockThreads, 4)
    merge_tiles(const JO_CONSTANT Runs<Key> runs, int done) {
  __shared__ int64_t windows[2][2];
  const int64_t tile = blockIdx.x;
  for (int which = 0; which < 2; ++which) {
    const Span span = runs.spans[2 * tile + which];
    if (span.merges() <= done) continue;
    const int from = (span.merges() - done) % 2;
    const Key* keys = runs.keys[from];
    const auto start_of = [&](int64_t run) {
      return clamp((span.first_tile() + (run << done)) * kTile, span.begin, span.end);
    };
    const int64_t run = (tile - span.first_tile()) >> done, other = start_of(run ^ 1);
    const int64_t begin = greater(span.begin, tile * kTile),
                  end = lesser(span.end, (tile + 1) * kTile);
    if (threadIdx.x < 2) {
      windows[which][threadIdx.x] = place_among(keys, other, start_of((run ^ 1) + 1),
                                                keys[threadIdx.x == 0 ? begin : end - 1], run % 2);
    }
    __syncthreads();
    const int64_t shift = start_of(run & ~1) - start_of(run) - other;
    for (int64_t i = begin + threadIdx.x; i < end; i += kBlockThreads) {
      const Key key = keys[i];
      const int64_t row = runs.rows[from][i];
      const int64_t place =
          i + shift + place_among(keys, windows[which][0], windows[which][1], key, run % 2);
      runs.keys[from ^ 1][place] = key;
      runs.rows[from ^ 1].set(place, row);
    }
  }
}

template <class Key>
Index sort_rows(Stream& stream, const Ordering& ordering, const Matrix& data, bool descending) {
  const int64_t rows = ordering.positions, tiles = ceil_div(rows, kTile),
                spare = tiles > 1 ? rows : 0;
  const Runs<Key> runs{{stream.scratch<Key>(spare), stream.scratch<Key>(spare)},
                       {stream.scratch_index(rows, rows), stream.scratch_index(spare, rows)},
                       stream.scratch<Span>(2 * tiles)};
  stream.launch(sort_tiles<Key>, {tiles, kBlockThreads, 2 * kTile * sizeof(Key)}, ordering, data,
                descending ? -1 : 0, runs);
  for (int done = 0; int64_t{1} << done < tiles; ++done) {
    stream.launch(merge_tiles<Key>, {tiles}, runs, done);
  }
  return runs.rows[0];
}

}  // namespace

Ordering sort_segments(Stream& stream, const Matrix& data, const Grouping& grouping,
                       bool descending) {
  Ordering ordering = group(stream, RowSegments::checked(stream, grouping));
  ordering.order = dispatch_number(data.dtype, [&]<class T>(T) {
    return sort_rows<Ordinal<T>>(stream, ordering, data, descending);
  });
  return ordering;
}

}  // namespace jagged::cuda
