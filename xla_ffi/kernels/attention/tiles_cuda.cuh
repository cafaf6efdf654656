// What attention's two directions share on CUDA. A block owns one tile of queries or of keys, for
// one head of k, and passes over the other side's tiles. Heads wider than a tile are cut into
// slices: a block reads all of them for its scores, and writes one.
#pragma once

#include "kernels/attention/signatures.h"
#include "kernels/matmul/sums_cuda.cuh"
#include "kernels/shared/checks_cuda.cuh"

namespace jagged::cuda {

// The heads in a tile, chosen so that it takes 16 KB at most.
template <class T, int kWidth>
inline constexpr int kHeads = lesser<int>(64, (16 << 10) / (kWidth * sizeof(T)));

template <class T, int kWidth>
using HeadTile = Tile<T, kHeads<T, kWidth>, kWidth>;

// Where heads begin, if a row has `group` of them and the first is number `member` of its row.
struct HeadRows {
  int64_t row_step, head_step;
  unsigned group, member = 0;

  JO_DEVICE int64_t operator()(int head) const {
    const unsigned at = member + head, row = group == 1 ? at : at / group;
    return row * row_step + (at - row * group) * head_step;
  }
  JO_DEVICE bool are_multiples_of(int count) const { return (row_step | head_step) % count == 0; }
};

// Some heads of consecutive rows of an array, numbered as a segment's queries are, for tiles of T.
template <class T>
struct Heads {
  char* first;
  DType dtype;
  int64_t width;
  HeadRows rows;

  JO_DEVICE Heads from(int64_t head) const {
    const int64_t row = rows.group == 1 ? head : head / rows.group;
    Heads moved = *this;
    moved.first += row * rows.row_step * stored_bytes(dtype);
    moved.rows.member = static_cast<unsigned>(head - row * rows.group);
    return moved;
  }

  // If `dtype` is T's.
  JO_DEVICE T* operator()(int head) const { return reinterpret_cast<T*>(first) + rows(head); }

  // A slice of `count` heads from `head` on.
  template <int kWidth>
  JO_DEVICE Window<HeadRows> window(int64_t head, int count, int slice) const {
    const Heads moved = from(head);
    return window_of<T>(moved.first + int64_t{slice} * kWidth * stored_bytes(dtype), dtype,
                        moved.rows, count, columns<kWidth>(slice));
  }

  template <int kWidth>
  JO_DEVICE int columns(int slice) const {
    return static_cast<int>(lesser<int64_t>(kWidth, width - int64_t{slice} * kWidth));
  }
};

// How blocks are numbered: by tile, then head of k, then slice.
struct AttentionGrid {
  Schedule schedule;
  unsigned slices;
};

struct AttentionJob {
  AttentionSegment segment{};
  int64_t head, first = 0;
  int slice;

  // An unused block gets a segment without queries or keys. Under a causal mask the last queries
  // and the first keys take longest, so `last_first` is for tiles of queries.
  JO_DEVICE AttentionJob(const AttentionInputs& args, const AttentionGrid& grid, bool last_first) {
    const unsigned block = last_first ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const auto heads = static_cast<unsigned>(args.k.rows);
    slice = block % grid.slices;
    head = block / grid.slices % heads;
    const auto [number, tile] = grid.schedule.locate(block / grid.slices / heads);
    if (number < 0) return;
    segment = args.segment(number);
    first = tile * grid.schedule.side;
  }

  template <class T>
  JO_DEVICE Heads<T> queries(const Stack& array) const {
    T* first = array.at<T>(segment.first_row) + head * segment.group * array.row_step;
    return {reinterpret_cast<char*>(first), kStoredAs<T>, array.width,
            HeadRows{array.step, array.row_step, static_cast<unsigned>(segment.group)}};
  }

  template <class T>
  JO_DEVICE Heads<T> keys(const Stack& array) const {
    return {array.address(segment.first_key, head), array.dtype, array.width,
            HeadRows{array.step, 0, 1}};
  }
};

// Keeps a tile filled from an array, and loads only when other heads or another slice are asked
// for.
template <class T, int kWidth>
class HeadCache {
 public:
  JO_DEVICE HeadCache(HeadTile<T, kWidth>& tile, const Heads<T>& heads)
      : tile(tile), heads(heads) {}

  // There has to be a barrier before this, if the tile was in use, and one after it.
  JO_DEVICE void hold(int64_t first, int count, int slice) {
    if (first == first_ && slice == slice_) return;
    first_ = first;
    slice_ = slice;
    Fetched<T, kHeads<T, kWidth>, kWidth> fetched;
    const auto window = heads.template window<kWidth>(first, count, slice);
    fetched.fetch(window);
    fetched.put(window, tile);
  }

  JO_DEVICE int columns(int slice) const { return heads.template columns<kWidth>(slice); }

  HeadTile<T, kWidth>& tile;
  const Heads<T> heads;

 private:
  int64_t first_ = -1;
  int slice_ = 0;
};

// sums += left * right. Without tensor cores, a tile's terms are first summed apart, or a long
// segment would add them one at a time to a total that dwarfs them.
template <class T, class Block, class Left, class Right>
JO_DEVICE void add_product(Block& sums, const Left& left, const Right& right, int depth) {
  if constexpr (kIsHalf<T>) {
    sums.add(left, right, depth);
  } else {
    Block own;
    own.add(left, right, depth);
    JO_UNROLL
    for (int i = 0; i < Block::kCount; ++i) sums[i] += own[i];
  }
}

// Whether the thread's share of a tile has NaN or infinity, which a factor of 0 would not hide.
template <class T, int kRows, int kColumns>
JO_DEVICE bool has_non_finite(const Tile<T, kRows, kColumns>& tile) {
  constexpr int kPack = kPackSize<T>;
  Accum<T> probe = 0;
  JO_NO_UNROLL
  for (int i = threadIdx.x * kPack; i < kRows * kColumns; i += kBlockThreads * kPack) {
    const auto pack = load<kPack>(tile[i / kColumns] + i % kColumns);
    JO_UNROLL
    for (int j = 0; j < kPack; ++j) probe += pack[j] * 0;
  }
  return probe != 0;
}

// `add_product`, term by term, over the keys below `seen_by(query)`. `factors` has a row for each
// query, and `sums` has one for each query or, if `kByKey`, for each key.
template <class T, bool kByKey, class Block, class Factors, class Right, class SeenBy>
JO_DEVICE void add_seen(Block& sums, const Factors& factors, const Right& right, int depth,
                        const SeenBy& seen_by) {
  JO_UNROLL
  for (int i = 0; i < Block::kCount; ++i) {
    Accum<T> sum = kIsHalf<T> ? sums[i] : 0;
    JO_NO_UNROLL
    for (int d = 0; d < depth; ++d) {
      const int query = kByKey ? d : sums.row(i), key = kByKey ? sums.row(i) : d;
      if (key < seen_by(query)) sum += widen(factors[query][key]) * widen(right[d][sums.column(i)]);
    }
    sums[i] = kIsHalf<T> ? sum : sums[i] + sum;
  }
}

// How far a sum over keys or queries has come. A long one is cut into runs, for `LongTotals`.
struct Progress {
  static constexpr int kLongestRun = 8192;

  int64_t done, terms;

  JO_DEVICE bool is_first() const { return done <= kLongestRun; }
  JO_DEVICE bool is_last() const { return done >= terms; }
  JO_DEVICE bool ends_run() const {
    return terms > kLongestRun && (is_last() || done % kLongestRun == 0);
  }
};

// Rounds `sums`, each times `factor(row)`, and writes them by way of `tile`. It is a barrier.
template <class T, int kWidth, class Block, class Factor>
JO_DEVICE void write_heads(const Window<HeadRows>& to, HeadTile<T, kWidth>& tile, Block& sums,
                           const Factor& factor) {
  __syncthreads();
  if (to.dtype != kStoredAs<T>) return write_cast<T>(to, sums, factor);
  JO_UNROLL
  for (int i = 0; i < Block::kCount; ++i) {
    tile[sums.row(i)][sums.column(i)] = narrow<T>(sums[i] * factor(sums.row(i)));
  }
  __syncthreads();
  write_tile(to, tile);
}

template <class T, int kWidth>
JO_DEVICE int heads_from(int64_t first, int64_t end) {
  return static_cast<int>(lesser<int64_t>(kHeads<T, kWidth>, end - first));
}

inline void validate_offsets(Stream& stream, AttentionInputs& args) {
  args.offsets = valid_offsets(stream, args.offsets, args.q.count, args.name);
  args.kv_offsets = valid_offsets(stream, args.kv_offsets, args.k.count, args.kv_name);
}

// Writes 0 to the rows that are slack, and to those of queries that see no key.
void clear_unused_rows(Stream& stream, const AttentionInputs& args, bool of_queries,
                       const Stack& first, const Stack& second = {});

// Calls `body(T{}, width)` with the width of the tiles as a compile-time constant.
template <class Body>
void dispatch_tiles(const AttentionInputs& args, const Body& body) {
  dispatch_float(args.q.dtype, [&]<class T>(T) {
    body(T{}, std::integral_constant<int, (kIsHalf<T> ? 128 : 64)>{});
  });
}

// Launches a block for each tile of queries, or else of keys, and each slice of `width` columns.
template <class T, int kWidth, class Shared, class Args>
void launch_tiles(Stream& stream, void (*kernel)(Args, AttentionGrid), const Args& args,
                  bool of_queries, int64_t width) {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  const Schedule schedule{of_queries ? args.offsets : args.kv_offsets, kHeads<T, kWidth>,
                          of_queries ? args.group : 1};
  const int64_t slots = schedule.slots(of_queries ? args.q.count : args.k.count),
                slices = ceil_div(width, kWidth);
  stream.launch(kernel, {slots * args.k.rows * slices, kBlockThreads, sizeof(Shared)}, args,
                AttentionGrid{schedule, static_cast<unsigned>(slices)});
}

}  // namespace jagged::cuda
