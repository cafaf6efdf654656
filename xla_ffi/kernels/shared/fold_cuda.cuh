// Reduces the rows of each segment. See tiles_cuda.cuh for the method, and for `Reader`.
//
// A `Writer` has `write<kCount>(segment, column, count, states)`, which gets the finished `States`
// of columns from `column` on, once for each segment, empty ones included.
#pragma once

#include "kernels/shared/tiles_cuda.cuh"

namespace jagged::cuda {

// The segment that started in an earlier tile and ends in this one.
template <class State>
struct ClosingTiles {
  struct Closing {
    int64_t segment, count;  // A count of 0 if there is none.
  };
  State* states;  // [tile, column]: of its rows in this tile.
  Closing* segments;
};

inline constexpr int kEmptiesPerWalker = 8;

template <int kCount, class State, class Writer>
JO_DEVICE void write_empty_segments(const Ordering& ordering, const Tiling& tiling,
                                    const Walker& walker, const Writer& writer) {
  JO_NO_UNROLL
  for (int i = 0; walker.has_columns && i < kEmptiesPerWalker; ++i) {
    const int64_t segment = (walker.tile * kEmptiesPerWalker + i) * tiling.walkers + walker.index;
    if (segment < ordering.segments() &&
        ordering.offsets[segment] == ordering.offsets[segment + 1]) {
      writer.template write<kCount>(segment, walker.column, 0, States<State, kCount>{});
    }
  }
}

// Left to choose, ptxas spills a few registers to fit one more block.
template <int kCount, class State, class Reader>
inline constexpr int kResidentBlocks =
    sizeof(State) == sizeof(Accum<typename Reader::Element>) &&
            std::is_same_v<Reader, RowReader<typename Reader::Element>>
        ? 3
        : 2;

// The blocks after the tiles' own look for empty segments.
template <int kCount, class State, class Reader, class Writer>
static __global__ void __launch_bounds__(kBlockThreads, (kResidentBlocks<kCount, State, Reader>))
    fold_kernel(Ordering ordering, Tiling tiling, Reader reader, Writer writer,
                OpenTiles<State> open_tiles, ClosingTiles<State> closing_tiles) {
  using Open = States<State, kCount>;
  __shared__ Uninitialized<Open, kBlockThreads> opens, closings;
  const unsigned tile_blocks = static_cast<unsigned>(tiling.blocks());
  const bool has_tile = blockIdx.x < tile_blocks;
  const Walker walker(tiling, has_tile ? blockIdx.x : blockIdx.x - tile_blocks, kCount);
  if (!has_tile) return write_empty_segments<kCount, State>(ordering, tiling, walker, writer);

  const Index& offsets = ordering.offsets;
  const int64_t begin = greater(walker.begin, offsets[0]);
  const int64_t end = walker.has_columns ? lesser(walker.end, offsets[ordering.segments()]) : 0;
  const bool is_first = walker.index == 0 && walker.column == 0;
  if (is_first) closing_tiles.segments[walker.tile] = {};
  Open states{};
  int64_t open_since = walker.begin, closing = -1;
  for (int64_t position = begin, next = 0; position < end;) {
    const Segment segment = Segment::at(offsets, position, next);
    if (is_first && segment.first < begin && segment.last <= walker.tile_end) {
      closing_tiles.segments[walker.tile] = {segment.number, segment.last - segment.first};
    }
    walk<kCount>(ordering, reader, position, lesser(segment.last, end), walker.column,
                 [&](int64_t, const auto& values) { states.push(values); });
    if (segment.last > end) {
      open_since = segment.first;
      break;
    }
    if (segment.first < begin) {
      closings[threadIdx.x] = states;
      closing = segment.number;
    } else {
      writer.template write<kCount>(segment.number, walker.column, segment.last - position, states);
    }
    states = {};
    position = segment.last;
    next = segment.number + 1;
  }

  merge_open_runs(&opens[0], states, tiling.lanes,
                  walker.index - walker.holder_of(open_since, tiling));
  if (walker.has_columns && walker.index == tiling.walkers - 1) {
    open_tiles.set(tiling, walker, opens[threadIdx.x], open_since);
  }
  if (closing < 0) return;
  states = closings[threadIdx.x];
  if (walker.index > 0) states = opens[threadIdx.x - tiling.lanes].then(states);
  const int64_t first = offsets[closing];
  if (first < walker.tile_begin) {
    states.copy_to(closing_tiles.states + walker.tile * tiling.width + walker.column);
  } else {
    writer.template write<kCount>(closing, walker.column, offsets[closing + 1] - first, states);
  }
}

template <class State, class Writer>
struct WriteClosing {
  ClosingTiles<State> closing_tiles;
  int64_t width;
  Writer writer;

  JO_DEVICE void operator()(int64_t tile, int64_t column, const States<State, 1>& earlier) const {
    const auto [segment, count] = closing_tiles.segments[tile];
    if (count == 0) return;
    const States<State, 1> rest{{closing_tiles.states[tile * width + column]}};
    writer.template write<1>(segment, column, count, earlier.then(rest));
  }
};

// No read straddles a multiple of `granule` columns, which divides `width`.
template <class State, class Reader, class Writer>
void reduce_segments(Stream& stream, const Ordering& ordering, const Reader& reader,
                     const Writer& writer, int64_t width, int64_t granule = 0) {
  if (width == 0 || ordering.segments() == 0) return;
  constexpr int kCount = kColumnsAtOnce<State, Reader>;
  const bool packs = width % kCount == 0 && granule % kCount == 0;
  const Tiling tiling(ordering.positions, width, packs ? kCount : 1);
  const OpenTiles<State> open(stream, tiling);
  const ClosingTiles<State> closing{
      stream.scratch<State>(tiling.tiles * width),
      stream.scratch<typename ClosingTiles<State>::Closing>(tiling.tiles)};
  const int64_t empties = ceil_div(ordering.segments(), kEmptiesPerWalker * tiling.walkers);
  stream.launch(
      packs ? fold_kernel<kCount, State, Reader, Writer> : fold_kernel<1, State, Reader, Writer>,
      {tiling.blocks() + empties * tiling.strips}, ordering, tiling, reader, writer, open, closing);
  chain_tiles(stream, tiling, open, WriteClosing<State, Writer>{closing, width, writer});
}

}  // namespace jagged::cuda
