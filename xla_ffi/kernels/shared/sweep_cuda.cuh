// A pass over all positions of an ordering in two launches, which are even under any skew.
//
// A block takes one of some equal chunks of positions, tile after tile. The first launch checks the
// offsets, and folds the rows of those segments that cross a cut between chunks. The second does
// the op's own work, and merges those states where it needs them.
#pragma once

#include <algorithm>

#include "kernels/shared/tiles_cuda.cuh"

// Several for each block that a GPU runs at once. With fewer, small inputs reach every path.
#ifndef JO_SWEEP_BLOCKS
#define JO_SWEEP_BLOCKS 2048
#endif

namespace jagged::cuda {

struct Sweep {
  Ordering ordering;
  Tiling tiling;
  int64_t chunks, chunk_rows, chunk_segments;
  Pointer<void> tails, heads;  // [chunk, pack]: `States` of the rows that `Chunk` calls so.
  int checkers;
  Pointer<int64_t> good_offsets;  // For each block that checks: the first bad position that it saw.

  Grid grid() const { return {chunks * tiling.strips, kBlockThreads, tiling.shared_bytes}; }
  JO_DEVICE unsigned chunk() const { return blockIdx.x / tiling.strips; }

  template <class Tile>
  JO_DEVICE typename Tile::Open& kept(void* states, int64_t chunk, const Tile& tile) const {
    return static_cast<typename Tile::Open*>(states)[chunk * tiling.packs + tile.pack];
  }

  // The merge of the tails of chunks begin:end. It is a barrier.
  template <class Tile, class Open = typename Tile::Open>
  JO_DEVICE Open merged_tails(const Tile& tile, int begin, int end) const {
    if (end - begin == 1) return tile.has_columns() ? kept(tails, begin, tile) : Open{};
    const int each = ceil_div(end - begin, tiling.walkers), first = begin + tile.walker * each;
    Open own{};
#pragma unroll 2
    for (int i = first; i < (tile.has_columns() ? lesser(end, first + each) : 0); ++i) {
      own = own.then(kept(tails, i, tile));
    }
    __syncthreads();
    tile.merge_runs(own, false);
    return tile.shared_states(tiling.walkers - 1);
  }
};

// A block's positions, of which begin:end are not slack. If a segment from an earlier chunk ends
// here, begin:head_end are its head. If one goes on in the next, tail_begin:end are its tail.
struct Chunk {
  int64_t slack_begin, begin, head_end, tail_begin, end, slack_end;
  int64_t first_segment;
  int first_chunk, last_chunk;  // Where its first segment starts, and where its last ends.

  // A whole block calls this, once. Bad offsets give a chunk that is wrong, but safe to read.
  static JO_DEVICE const Chunk& of_block(const Sweep& sweep, const Starts& starts) {
    __shared__ Chunk chunk;
    const int64_t segments = starts.size - 1, positions = sweep.ordering.positions;
    const int64_t from = lesser(positions, sweep.chunk() * sweep.chunk_rows);
    const int64_t to = lesser(positions, from + sweep.chunk_rows);
    if (warp_index() < 2) {
      const int64_t begin = clamp(starts[0], from, to), end = clamp(starts[segments], begin, to);
      int64_t segment = 0, first = begin, last = end;
      if (begin < end) {
        segment = warp_search(starts, 0, segments - 1, warp_index() == 0 ? begin : end - 1);
        first = starts[segment];
        last = starts[segment + 1];
      }
      if (threadIdx.x == 0) {
        chunk.slack_begin = from;
        chunk.begin = begin;
        chunk.head_end = first < begin && last <= end ? last : begin;
        chunk.first_segment = segment;
        chunk.first_chunk =
            first < from ? static_cast<int>(first / sweep.chunk_rows) : sweep.chunk();
      } else if (threadIdx.x == kWarpSize) {
        chunk.tail_begin = last > end ? greater(begin, first) : end;
        chunk.end = end;
        chunk.last_chunk = static_cast<int>((last - 1) / sweep.chunk_rows);
        chunk.slack_end = to;
      }
    }
    __syncthreads();
    return chunk;
  }

  template <class Tile, class T>
  JO_DEVICE void clear_slack(const Tile& tile, const Pointer<T>& out) const {
    tile.write_zeros(slack_begin, begin, out);
    tile.write_zeros(end, slack_end, out);
  }
};

// The least `value` in the block, which is at most `most`. A whole block calls this, once.
static JO_DEVICE int64_t least_in_block(int64_t value, int64_t most) {
  __shared__ unsigned long long least;
  if (threadIdx.x == 0) least = most;
  if (!__syncthreads_or(value < most)) return most;
  atomicMin(&least, static_cast<unsigned long long>(value));
  __syncthreads();
  return static_cast<int64_t>(least);
}

static JO_DEVICE void check_offsets(const Sweep& sweep) {
  if (blockIdx.x >= static_cast<unsigned>(sweep.checkers)) return;
  const Ordering& ordering = sweep.ordering;
  const Index& offsets = ordering.offsets;
  int64_t good = offsets.size;
#pragma unroll 2
  for (int64_t i = global_thread(); i < offsets.size; i += sweep.checkers * kBlockThreads) {
    const int64_t before = offsets[i - (i > 0)], own = offsets[i];
    if (own < before || !is_within(own, ordering.positions + 1)) good = lesser(good, i);
  }
  good = least_in_block(good, offsets.size);
  if (threadIdx.x > 0) return;
  sweep.good_offsets[blockIdx.x] = good;
  if (good < offsets.size) ordering.faults.record(check_offset(offsets, good, ordering.positions));
}

// For the second launch: segments from the first bad offset on are empty. A whole block calls this.
static JO_DEVICE Starts checked_starts(const Sweep& sweep) {
  const int64_t size = sweep.ordering.offsets.size;
  int64_t good = size;
  for (int i = threadIdx.x; i < sweep.checkers; i += kBlockThreads) {
    good = lesser(good, sweep.good_offsets[i]);
  }
  return {sweep.ordering, size, greater<int64_t>(0, least_in_block(good, size) - 1)};
}

template <int kCount, class State, class Reader>
static __global__ void __launch_bounds__(kBlockThreads, (kSweepBlocks<State, Reader>))
    cuts_kernel(const JO_CONSTANT Sweep sweep, const JO_CONSTANT Reader reader) {
  check_offsets(sweep);
  const int64_t size = sweep.ordering.offsets.size;
  const Chunk& chunk = Chunk::of_block(sweep, {sweep.ordering, size, size - 1});
  SweptTile<kCount, State, Reader> tile(sweep.ordering, sweep.tiling, reader);
  JO_NO_UNROLL
  for (int is_head = 0; is_head <= static_cast<bool>(sweep.heads); ++is_head) {
    const auto states = tile.fold_positions(is_head ? chunk.begin : chunk.tail_begin,
                                            is_head ? chunk.head_end : chunk.end);
    if (tile.has_columns() && tile.walker == 0) {
      sweep.kept(is_head ? sweep.heads : sweep.tails, sweep.chunk(), tile) = states;
    }
  }
}

enum class Yield { kSegments, kRunningRows, kRows };

// Makes the first launch, and returns the arguments of the second.
template <int kCount, class State, class Reader>
Sweep begin_sweep(Stream& stream, const Ordering& ordering, const Reader& reader, int64_t width,
                  Yield yield) {
  using Tile = SweptTile<kCount, State, Reader>;
  const Tiling tiling = Tile::tiling_for(ordering, width);
  // More blocks end more evenly. But to write rows, each merges the states of all in its segment.
  const int64_t most_blocks = JO_SWEEP_BLOCKS * (yield == Yield::kSegments ? 2 : 1);
  const int64_t most_chunks = ceil_div(most_blocks, tiling.strips);
  const int64_t tiles = greater<int64_t>(1, ceil_div(ordering.positions, tiling.rows));
  const int64_t tiles_each = ceil_div(tiles, most_chunks);
  const int64_t chunks = greater(ceil_div(tiles, tiles_each),
                                 lesser(most_chunks, ordering.segments() / (2 * tiling.rows)));
  const int64_t checkers = ordering.is_checked
                               ? 0
                               : std::min({chunks * tiling.strips, int64_t{1024},
                                           ceil_div(ordering.offsets.size, 2 * kBlockThreads)});
  const auto states = [&] { return stream.scratch<typename Tile::Open>(chunks * tiling.packs); };
  const Sweep sweep{.ordering = ordering,
                    .tiling = tiling,
                    .chunks = chunks,
                    .chunk_rows = tiles_each * tiling.rows,
                    .chunk_segments = ceil_div(ordering.segments(), chunks),
                    .tails = states(),
                    .heads = yield == Yield::kRows ? states() : nullptr,
                    .checkers = static_cast<int>(checkers),
                    .good_offsets = stream.scratch<int64_t>(checkers)};
  if (chunks > 1 || checkers > 0) {
    stream.launch(cuts_kernel<kCount, State, Reader>, sweep.grid(), sweep, reader);
  }
  return sweep;
}

// Calls `body(count)` with the columns that a thread takes, as a compile-time constant. No read
// straddles a multiple of `granule` columns, which divides `width`.
template <class State, class Reader, class Body>
void dispatch_columns(int64_t width, int64_t granule, const Body& body) {
  constexpr int kCount = kColumnsAtOnce<State, Reader>;
  if (width % kCount == 0 && granule % kCount == 0) {
    return body(std::integral_constant<int, kCount>{});
  }
  body(std::integral_constant<int, 1>{});
}

}  // namespace jagged::cuda
