// What attention's two directions share on CUDA. A block owns one tile of queries or of keys, for
// one head of k, and passes over the other side's tiles. Heads wider than a tile are cut into
// slices: a block reads all of them for its scores, and writes one.
#pragma once

#include "kernels/attention/signatures.h"
#include "kernels/attention/walk_cuda.cuh"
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

// How blocks are numbered: by part of the keys, then tile, then head of k, then slice.
struct AttentionGrid {
  Schedule schedule;
  unsigned slices, parts, blocks_of_part;
  // For `RunTotals` of the one or two results. Null if no sum can be long.
  Pointer<void> totals[2];
};

struct AttentionJob {
  AttentionSegment segment{};
  int64_t head, first = 0;
  int slice;
  Part part;

  // An unused block gets a segment without queries or keys. Under a causal mask the last queries
  // and the first keys take longest, so `last_first` is for tiles of queries.
  JO_DEVICE AttentionJob(const AttentionInputs& args, const AttentionGrid& grid, bool last_first) {
    part = {blockIdx.x / grid.blocks_of_part, grid.parts};
    const unsigned own = blockIdx.x % grid.blocks_of_part;
    const unsigned block = last_first ? grid.blocks_of_part - 1 - own : own;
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

  // Of the forward pass. Those of one part of the keys follow those of another.
  template <class T>
  JO_DEVICE Heads<T> results(const Stack& array) const {
    return {array.address(part.number * array.count + segment.first_row, head * segment.group),
            array.dtype, array.width,
            HeadRows{array.step, array.row_step, static_cast<unsigned>(segment.group)}};
  }

  template <class T>
  JO_DEVICE Heads<T> keys(const Stack& array) const {
    return {array.address(segment.first_key, head), array.dtype, array.width,
            HeadRows{array.step, 0, 1}};
  }

  // For the block's `count` lines of `result`. In `scratch`, those of one head of k lie together.
  template <class T, int kWidth>
  JO_DEVICE RunTotals<T> totals(void* scratch, const Stack& result, bool of_queries,
                                int count) const {
    const int64_t group = of_queries ? segment.group : 1, column = int64_t{slice} * kWidth;
    const int64_t row = head * result.count + (of_queries ? segment.first_row : segment.first_key);
    const int64_t line = part.number * result.count * result.rows + row * group + first;
    return {scratch ? static_cast<RunTotal<T>*>(scratch) + line * result.width + column : nullptr,
            result.width, count, static_cast<int>(lesser<int64_t>(kWidth, result.width - column))};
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

// `add_product`, term by term, over the keys in the bits `seen_by(query)`. `factors` has a row for
// each query, and `sums` has one for each query or, if `kByKey`, for each key.
template <class T, bool kByKey, class Block, class Factors, class Right, class SeenBy>
JO_DEVICE void add_seen(Block& sums, const Factors& factors, const Right& right, int depth,
                        const SeenBy& seen_by) {
  JO_UNROLL
  for (int i = 0; i < Block::kCount; ++i) {
    Accum<T> sum = kIsHalf<T> ? sums[i] : 0;
    JO_NO_UNROLL
    for (int d = 0; d < depth; ++d) {
      const int query = kByKey ? d : sums.row(i), key = kByKey ? sums.row(i) : d;
      if (seen_by(query) >> key & 1)
        sum += widen(factors[query][key]) * widen(right[d][sums.column(i)]);
    }
    sums[i] = kIsHalf<T> ? sum : sums[i] + sum;
  }
}

// One query's meeting with a tile of keys, which a few neighbouring threads share.
template <class T, int kWidth>
struct QueryLine {
  static constexpr int kSide = kHeads<T, kWidth>, kThreads = kBlockThreads / kSide,
                       kEach = kSide / kThreads;

  static JO_DEVICE int query() { return threadIdx.x / kThreads; }
  static JO_DEVICE int key(int i) { return threadIdx.x % kThreads + i * kThreads; }
  static JO_DEVICE bool leads() { return threadIdx.x % kThreads == 0; }

  // Bits by key.
  uint64_t seen = 0, kept = 0;

  // Calls `add_bias(key, bias)` for the thread's keys that are seen, if scores are changed at all.
  template <class AddBias>
  JO_DEVICE QueryLine(const AttentionInputs& args, const AttentionJob& job, Interval queries,
                      int64_t first_key, const AddBias& add_bias) {
    const int64_t own = queries.begin + query();
    if (own < queries.end) {
      const auto [near, far] = job.segment.keys_seen_by_any({own, own + 1});
      seen = lines_between(near.begin, near.end, first_key) |
             lines_between(far.begin, far.end, first_key);
    }
    kept = args.changes.has_any() ? 0 : seen;
    if (!args.changes.has_any()) return;
    const QueryFacts facts = args.facts_of(job.segment, job.head, lesser(own, queries.end - 1));
    JO_NO_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (!(seen >> key(i) & 1)) continue;
      const int64_t position = first_key + key(i), row = job.segment.first_key + position;
      add_bias(key(i), args.changes.bias<Accum<T>>(facts, row, position));
      kept |= uint64_t{args.changes.keeps(facts, row)} << key(i);
    }
    kept = warp_reduce(kept, Plus{}, kThreads);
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

// Records bad data, and makes the offsets safe to follow.
void validate(Stream& stream, AttentionInputs& args);

// Writes 0 to the rows that are slack, to queries that see no key, and to keys past their lengths.
void clear_unused_rows(Stream& stream, const AttentionInputs& args, bool of_queries,
                       const Stack& first, const Stack& second = {});

// `parts` has the results for `count` parts of the keys.
void merge_parts(Stream& stream, const Attention& args, const Attention& parts, int count);
void write_lse(Stream& stream, const Attention& args);

// Calls `body(T{}, width)` with the width of the tiles as a compile-time constant.
template <class Body>
void dispatch_tiles(const AttentionInputs& args, const Body& body) {
  dispatch_float(args.q.dtype, [&]<class T>(T) {
    body(T{}, std::integral_constant<int, (kIsHalf<T> ? 128 : 64)>{});
  });
}

// A launch that writes one or two results, which have rows like those of q or else of k.
struct Pass {
  bool of_queries;
  Stack results[2];
  int parts = 1;

  // A block for each tile of `side` lines, and each slice of `width` columns.
  template <class T, class Shared, class Args>
  void launch(Stream& stream, void (*kernel)(Args, AttentionGrid), const Args& args, int side,
              int width, int threads) const {
    static_assert(sizeof(Shared) <= kMaxSharedBytes);
    const int64_t slices =
        ceil_div(greater<int64_t>(1, greater(results[0].width, results[1].width)), width);
    AttentionGrid grid{
        {of_queries ? args.offsets : args.kv_offsets, side, of_queries ? args.group : 1},
        static_cast<unsigned>(slices),
        static_cast<unsigned>(parts),
        0,
        {}};
    // A walk's two stretches may each end in a ragged tile.
    const int64_t lines = of_queries ? args.k.count : args.q.count * args.group;
    for (int i = 0; i < 2 && (lines + 2 * side) / parts + side > Walk<int, 1>::kLongestRun; ++i) {
      grid.totals[i] = stream.scratch<RunTotal<T>>(parts * results[i].span());
    }
    const int64_t blocks = grid.schedule.slots(results[0].count) * args.k.rows * slices;
    grid.blocks_of_part = static_cast<unsigned>(blocks);
    stream.launch(kernel, {blocks * parts, threads, sizeof(Shared)}, args, grid);
  }
};

}  // namespace jagged::cuda
