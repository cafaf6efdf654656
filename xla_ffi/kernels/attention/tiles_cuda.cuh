// What attention's forward and backward kernels share on CUDA: the mapping from blocks to tiles,
// and loads, products and stores of tiles.
//
// A block holds one tile of queries or of keys, for one KV head, and loops over the tiles of the
// other side. A "line" is one query or one key. Heads wider than a tile are cut into slices of
// columns: a block reads all slices to compute its scores, but writes only one.
#pragma once

#include "kernels/attention/signatures.h"
#include "kernels/attention/tile_range_cuda.cuh"
#include "kernels/matmul/sums_cuda.cuh"
#include "kernels/shared/checks_cuda.cuh"

namespace jagged::cuda {

// The lines in a tile, chosen so that it takes at most 16 KB.
template <class T, int kWidth>
inline constexpr int kHeads = min<int>(64, (16 << 10) / (kWidth * sizeof(T)));

template <class T, int kWidth>
using HeadTile = Tile<T, kHeads<T, kWidth>, kWidth>;

// The offset of each line, where every row of the array has `group` lines, and line 0 is number
// `member` of its row.
struct HeadRows {
  int64_t row_step, head_step;
  unsigned group, member = 0;

  JO_DEVICE int64_t operator()(int head) const {
    const unsigned at = member + head, row = group == 1 ? at : at / group;
    return row * row_step + (at - row * group) * head_step;
  }
  JO_DEVICE bool are_multiples_of(int count) const { return (row_step | head_step) % count == 0; }
};

// `group` adjacent heads in each of some consecutive rows of an array, numbered as a segment's
// queries are. They are loaded into tiles of T.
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

  // The address of a head. `dtype` must be T's.
  JO_DEVICE T* operator()(int head) const { return reinterpret_cast<T*>(first) + rows(head); }

  // A window on one slice of the columns of `count` heads, starting at `head`.
  template <int kWidth>
  JO_DEVICE Window<HeadRows> window(int64_t head, int count, int slice) const {
    const Heads moved = from(head);
    return window_of<T>(moved.first + int64_t{slice} * kWidth * stored_bytes(dtype), dtype,
                        moved.rows, count, columns<kWidth>(slice));
  }

  template <int kWidth>
  JO_DEVICE int columns(int slice) const {
    return static_cast<int>(min<int64_t>(kWidth, width - int64_t{slice} * kWidth));
  }
};

// Blocks are numbered by KV split, then tile, then KV head, then slice, which varies fastest.
struct AttentionGrid {
  TileSchedule schedule;
  unsigned slices, parts, blocks_of_part;
  // Scratch space for the `RunTotals` of each result. It is null if no sum can be long.
  Pointer<void> totals[2];
};

struct AttentionJob {
  AttentionSegment segment{};
  int64_t head, first = 0;
  int slice;
  Part part;

  // Finds this block's work. An unused block gets a segment with no queries or keys. Under a causal
  // mask the last queries and the first keys take longest, so tiles of queries are launched
  // `last_first`.
  JO_DEVICE AttentionJob(const AttentionInputs& args, const AttentionGrid& grid, bool last_first) {
    part = {blockIdx.x / grid.blocks_of_part, grid.parts};
    const unsigned block_in_part = blockIdx.x % grid.blocks_of_part;
    const unsigned block = last_first ? grid.blocks_of_part - 1 - block_in_part : block_in_part;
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

  // A result of the forward pass. With split-KV, the array holds each split's results in turn.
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

  // The totals for the block's `count` lines of `result`. In `scratch`, the lines of one KV head
  // are contiguous.
  template <class T, int kWidth>
  JO_DEVICE RunTotals<T> totals(void* scratch, const Stack& result, bool of_queries,
                                int count) const {
    const int64_t group = of_queries ? segment.group : 1, column = int64_t{slice} * kWidth;
    const int64_t row = head * result.count + (of_queries ? segment.first_row : segment.first_key);
    const int64_t line = part.number * result.count * result.rows + row * group + first;
    return {scratch ? static_cast<RunTotal<T>*>(scratch) + line * result.width + column : nullptr,
            result.width, count, static_cast<int>(min<int64_t>(kWidth, result.width - column))};
  }
};

// A shared tile that is reloaded only when other heads or another slice are asked for.
template <class T, int kWidth>
class HeadCache {
 public:
  JO_DEVICE HeadCache(HeadTile<T, kWidth>& tile, const Heads<T>& heads)
      : tile(tile), heads(heads) {}

  // It needs a barrier after it, and one before it if the tile was in use.
  JO_DEVICE void hold(int64_t first, int count, int slice) {
    if (first == first_ && slice == slice_) return;
    first_ = first;
    slice_ = slice;
    PrefetchedTile<T, kHeads<T, kWidth>, kWidth> fetched;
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

// sums += left @ right
template <class T, class Block, class Left, class Right>
JO_DEVICE void add_product(Block& sums, const Left& left, const Right& right, int depth) {
  if constexpr (kIsHalf<T>) {
    sums.add(left, right, depth);
  } else {
    add_summed_product<Block>(sums, left, right, depth);
  }
}

// Whether this thread's share of a tile holds NaN or infinity, which a masked factor of 0 would not
// cancel.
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

// A slow form of `add_product` that skips masked terms. `seen_by(query)` gives a bit for each key
// that the query sees. `factors` has a row for each query, and `sums` has one for each query or, if
// `kByKey`, for each key.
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

// One query's row of a tile of scores, which a few adjacent threads share.
template <class T, int kWidth>
struct QueryLine {
  static constexpr int kSide = kHeads<T, kWidth>, kThreads = kBlockThreads / kSide,
                       kEach = kSide / kThreads;

  static JO_DEVICE int query() { return threadIdx.x / kThreads; }
  static JO_DEVICE int key(int i) { return threadIdx.x % kThreads + i * kThreads; }
  static JO_DEVICE bool leads() { return threadIdx.x % kThreads == 0; }

  // A bit for each key: whether the mask allows it, and whether dropout also keeps it.
  uint64_t seen = 0, kept = 0;

  // If there are any score modifiers, calls `add_bias(key, bias)` for each of the thread's unmasked
  // keys.
  template <class AddBias>
  JO_DEVICE QueryLine(const AttentionInputs& args, const AttentionJob& job, Interval queries,
                      int64_t first_key, const AddBias& add_bias) {
    const int64_t this_query = queries.begin + query();
    if (this_query < queries.end) {
      const auto [near, far] = job.segment.keys_seen_by_any({this_query, this_query + 1});
      seen = lines_between(near.begin, near.end, first_key) |
             lines_between(far.begin, far.end, first_key);
    }
    kept = args.modifiers.has_any() ? 0 : seen;
    if (!args.modifiers.has_any()) return;
    const QueryInfo info = args.info_of(job.segment, job.head, min(this_query, queries.end - 1));
    JO_NO_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (!(seen >> key(i) & 1)) continue;
      const int64_t position = first_key + key(i), row = job.segment.first_key + position;
      add_bias(key(i), args.modifiers.bias<Accum<T>>(info, row, position));
      kept |= uint64_t{args.modifiers.keeps(info, row)} << key(i);
    }
    kept = warp_reduce(kept, Plus{}, kThreads);
  }
};

// Multiplies `sums` by `factor(row)`, rounds them, and writes them out through `tile` so that the
// stores coalesce. It is a barrier.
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
  return static_cast<int>(min<int64_t>(kHeads<T, kWidth>, end - first));
}

// Records bad data, and replaces the offsets by copies that are safe to follow.
void validate(Stream& stream, AttentionInputs& args);

// Writes zeros to slack rows, and to queries that see no key or to keys past their `kv_lengths`.
void clear_unused_rows(Stream& stream, const AttentionInputs& args, bool of_queries,
                       const Stack& first, const Stack& second = {});

// Merges the results of `count` KV splits, which `parts` holds, into those of `args`.
void merge_kv_splits(Stream& stream, const Attention& args, const Attention& parts, int count);
void write_lse(Stream& stream, const Attention& args);

// Calls `body(T{}, width)` with the width of the tiles as a compile-time constant.
template <class Body>
void dispatch_tiles(const AttentionInputs& args, const Body& body) {
  dispatch_float(args.q.dtype, [&]<class T>(T) {
    body(T{}, std::integral_constant<int, (kIsHalf<T> ? 128 : 64)>{});
  });
}

// A launch that writes one or two results, which have a row for each row of q or else of k.
struct AttentionPass {
  bool of_queries;
  Stack results[2];
  int parts = 1;

  // Launches a block for each tile of `side` lines, KV head, slice of `width` columns and KV split.
  template <class T, class Shared, class Args>
  void launch(Stream& stream, void (*kernel)(Args, AttentionGrid), const Args& args, int side,
              int width, int threads) const {
    static_assert(sizeof(Shared) <= kMaxSharedBytes);
    const int64_t slices =
        ceil_div(max<int64_t>(1, max(results[0].width, results[1].width)), width);
    AttentionGrid grid{
        {of_queries ? args.offsets : args.kv_offsets, side, of_queries ? args.group : 1},
        static_cast<unsigned>(slices),
        static_cast<unsigned>(parts),
        0,
        {}};
    // Each of a `TileRange`'s two intervals may end in a partial tile, hence the `2 * side`.
    const int64_t lines = of_queries ? args.k.count : args.q.count * args.group;
    for (int i = 0; i < 2 && (lines + 2 * side) / parts + side > TileRange<int, 1>::kLongestRun;
         ++i) {
      grid.totals[i] = stream.scratch<RunTotal<T>>(parts * results[i].span());
    }
    const int64_t blocks = grid.schedule.slots(results[0].count) * args.k.rows * slices;
    grid.blocks_of_part = static_cast<unsigned>(blocks);
    stream.launch(kernel, {blocks * parts, threads, sizeof(Shared)}, args, grid);
  }
};

}  // namespace jagged::cuda
