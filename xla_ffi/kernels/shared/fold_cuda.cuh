// Reduces the rows of each segment. See sweep_cuda.cuh for the method.
//
// A `Writer` has `write<kCount>(segment, column, count, states)`, which gets the finished `States`
// of columns from `column` on, once for each segment. Unless `count` is 0, its offsets are good.
#pragma once

#include "kernels/shared/sweep_cuda.cuh"

namespace jagged::cuda {

template <int kCount, class State, class Reader, class Writer>
static __global__ void __launch_bounds__(kBlockThreads, (kSweepBlocks<State, Reader>))
    fold_kernel(const JO_CONSTANT Sweep sweep, const JO_CONSTANT Reader reader,
                const JO_CONSTANT Writer writer) {
  using Open = States<State, kCount>;
  const Tiling& tiling = sweep.tiling;
  const Starts starts = checked_starts(sweep);
  const Chunk& chunk = Chunk::of_block(sweep, starts);
  SweptTile<kCount, State, Reader> tile(sweep.ordering, tiling, reader);
  Open earlier{};
  if (chunk.begin < chunk.head_end)
    earlier = sweep.merged_tails(tile, chunk.first_chunk, sweep.chunk());

  JO_NO_UNROLL
  for (int64_t begin = chunk.begin, next = chunk.first_segment; begin < chunk.tail_begin;
       begin += tiling.rows) {
    const int64_t first_segment = next, end = lesser(begin + tiling.rows, chunk.tail_begin);
    tile.start_loading(begin, end);
    next = tile.label(starts, first_segment, begin, end);
    tile.finish_loading();

    const int tail_begin = tile.tail_begin(first_segment);
    tile.merge_tails(tail_begin);
    Open own = tile.has_columns() ? tile.open_after(tile.walker - 1, earlier) : Open{};
    earlier = tile.open_after(tiling.walkers - 1, earlier);
    JO_NO_UNROLL
    for (int i = tile.run_begin(); i < tail_begin; ++i) {
      const int64_t segment = tile.label_of(i);
      own.push(tile.values(i));
      if (segment < first_segment) continue;
      writer.template write<kCount>(segment, tile.column(), begin + i + 1 - starts[segment], own);
      own = {};
    }
  }

  // Each chunk also takes an equal share of the segments, to write those that are empty.
  const int64_t first = sweep.chunk() * sweep.chunk_segments;
  const int64_t last =
      tile.has_columns() ? lesser(starts.size - 1, first + sweep.chunk_segments) : 0;
  JO_NO_UNROLL
  for (int64_t segment = first + tile.walker; segment < last; segment += tiling.walkers) {
    if (starts[segment] == starts[segment + 1]) {
      writer.template write<kCount>(segment, tile.column(), 0, Open{});
    }
  }
}

template <class State, class Reader, class Writer>
void reduce_segments(Stream& stream, const Ordering& ordering, const Reader& reader,
                     const Writer& writer, int64_t width, int64_t granule = 0) {
  dispatch_columns<State, Reader>(
      width, granule, [&]<int kCount>(std::integral_constant<int, kCount>) {
        const Sweep sweep =
            begin_sweep<kCount, State>(stream, ordering, reader, width, Yield::kSegments);
        stream.launch(fold_kernel<kCount, State, Reader, Writer>, sweep.grid(), sweep, reader,
                      writer);
      });
}

}  // namespace jagged::cuda
