// Spreads the positions of an ordering over threads, evenly under any skew.
//
// A block takes a tile of positions, and each of its walkers a short run of them. A walker is a few
// neighbouring threads, one for each pack of columns. A segment that is still open where a run ends
// is merged across the block, and one that is open where a tile ends is merged by a later launch.
// The cuts follow from shapes alone and merges keep row order, so results are the same every time.
// Merging is mostly by trees, so rounding error hardly grows with a segment's length.
//
// A `Reader` has an `Element` type and `read<kCount>(row, column)`, which only loads. Entry `i` of
// what that returns is pushed to the `State`, a reducer, of column `column + i`.
#pragma once

#include <bit>

#include "kernels/shared/ordering_cuda.cuh"

namespace jagged::cuda {

template <class T>
struct RowReader {
  using Element = T;
  const T* data;
  int64_t stride;

  explicit RowReader(const Matrix& matrix) : data(matrix.as<T>()), stride(matrix.stride) {}

  template <int kCount>
  JO_DEVICE Pack<T, kCount> read(int64_t row, int64_t column) const {
    return load<kCount>(data + row * stride + column);
  }
};

template <int kCount, class Reader>
using Loaded = decltype(std::declval<Reader>().template read<kCount>(0, 0));

template <class State, int kCount>
struct States {
  State of[kCount];

  JO_DEVICE const State& operator[](int i) const { return of[i]; }

  template <class Values>
  JO_DEVICE void push(const Values& values) {
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) of[i].push(values[i]);
  }

  JO_DEVICE States then(const States& later) const {
    States both = *this;
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) both.of[i].merge(later.of[i]);
    return both;
  }

  JO_DEVICE void copy_to(State* to) const {
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) to[i] = of[i];
  }
};

// The columns that a thread takes: 16 bytes of a row, unless their states would be too large.
template <class State, class Reader>
inline constexpr int kColumnsAtOnce = lesser<int>(
    kPackSize<typename Reader::Element>, std::bit_floor(greater<size_t>(1, 64 / sizeof(State))));

struct Tiling {
  int64_t width, tiles;
  int lanes, walkers, run;
  unsigned strips;  // Blocks side by side, for wide rows.

  Tiling(int64_t positions, int64_t width, int columns_at_once) : width(width) {
    const int64_t packs = width / columns_at_once;
    strips = static_cast<unsigned>(ceil_div(packs, kWarpSize));
    lanes = static_cast<int>(ceil_div(packs, int64_t{strips}));
    walkers = kBlockThreads / lanes;
    // Short runs keep a warp's loads together for narrow rows, and make enough blocks for few
    // rows. Long ones bound the number of tiles that one thread has to chain.
    const auto tiles_for = [&] { return ceil_div(positions, int64_t{walkers} * run); };
    run = 8;
    while (run < lesser(32, 8 * lanes) && tiles_for() * strips > 4096) run *= 2;
    while (run < 512 && tiles_for() > 1 << 17) run *= 2;
    tiles = tiles_for();
  }

  JO_SHARED int64_t blocks() const { return tiles * strips; }
};

struct Walker {
  int index;
  bool has_columns;
  int64_t column, tile, tile_begin, tile_end;
  int64_t begin, end;  // Its run, slack included.

  JO_DEVICE Walker(const Tiling& tiling, unsigned block, int columns_at_once)
      : index(threadIdx.x / tiling.lanes), tile(block / tiling.strips) {
    const int64_t pack = int64_t{block % tiling.strips} * tiling.lanes + threadIdx.x % tiling.lanes;
    column = pack * columns_at_once;
    has_columns = index < tiling.walkers && column < tiling.width;
    tile_begin = tile * tiling.walkers * tiling.run;
    tile_end = tile_begin + tiling.walkers * tiling.run;
    begin = tile_begin + index * tiling.run;
    end = begin + tiling.run;
  }

  // The first walker of this tile that holds a part of the segment that starts at `first`.
  JO_DEVICE int holder_of(int64_t first, const Tiling& tiling) const {
    return first <= tile_begin ? 0 : static_cast<int>(first - tile_begin) / tiling.run;
  }
};

// Positions first:last are segment `number`.
struct Segment {
  int64_t number, first, last;

  // The position is not slack, and lies in segment `lowest` or a later one.
  static JO_DEVICE Segment at(const Index& offsets, int64_t position, int64_t lowest = 0) {
    int64_t number = lowest;
    if (offsets[number + 1] <= position) {
      // Mostly a few segments are empty, and sometimes very many.
      const int64_t near = lesser(number + 4, offsets.size - 1);
      const int64_t high = offsets[near] > position ? near - 1 : offsets.size - 2;
      number = last_start_between(offsets, number + 1, high, position);
    }
    return {number, offsets[number], offsets[number + 1]};
  }
};

// Calls `use(row, values)` for positions begin:end in order, with several loads in flight.
template <int kCount, class Reader, class Use>
JO_DEVICE void walk(const Ordering& ordering, const Reader& reader, int64_t begin, int64_t end,
                    int64_t column, const Use& use) {
  constexpr int kInFlight = 4;
  JO_NO_UNROLL
  for (int left = static_cast<int>(end - begin); left > 0; left -= kInFlight, begin += kInFlight) {
    int64_t rows[kInFlight];
    Loaded<kCount, Reader> held[kInFlight];
    JO_UNROLL
    for (int i = 0; i < kInFlight; ++i) rows[i] = ordering.row(begin + lesser(i, left - 1));
    JO_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i < left) held[i] = reader.template read<kCount>(rows[i], column);
    }
    JO_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i < left) use(rows[i], held[i]);
    }
  }
}

// A whole block calls this, as a series of runs of `lanes` threads. Each thread's entry of `shared`
// becomes the merge of the states in its lane, from `reach` runs before its own up to its own.
template <class Open>
JO_DEVICE void merge_open_runs(Open* shared, Open own, int lanes, int reach) {
  shared[threadIdx.x] = own;
  for (int distance = 1; __syncthreads_or(distance <= reach); distance *= 2) {
    if (distance <= reach) own = shared[threadIdx.x - distance * lanes].then(own);
    __syncthreads();
    if (distance <= reach) shared[threadIdx.x] = own;
  }
}

// What is open at the end of each tile.
template <class State>
struct OpenTiles {
  State* states;         // [tile, column]
  int64_t* first_tiles;  // The tile in which that segment starts; this one, if none is open.

  OpenTiles(Stream& stream, const Tiling& tiling)
      : states(stream.scratch<State>(tiling.tiles * tiling.width)),
        first_tiles(stream.scratch<int64_t>(tiling.tiles)) {}

  // For the last walker, whose open segment starts at `first`.
  template <int kCount>
  JO_DEVICE void set(const Tiling& tiling, const Walker& walker, const States<State, kCount>& open,
                     int64_t first) const {
    open.copy_to(states + walker.tile * tiling.width + walker.column);
    if (walker.column == 0) first_tiles[walker.tile] = first / (tiling.walkers * tiling.run);
  }
};

inline constexpr int kChainThreads = 512;

// A block takes `lanes` columns of all tiles, and each of its threads `run` tiles of one column.
template <class State, class Use>
static __global__ void __launch_bounds__(kChainThreads, 1)
    chain_kernel(OpenTiles<State> open, int64_t tiles, int64_t width, int lanes, int64_t run,
                 Use use) {
  using Open = States<State, 1>;
  __shared__ Uninitialized<Open, kChainThreads> merged;
  const int index = threadIdx.x / lanes;
  const int64_t column = int64_t{blockIdx.x} * lanes + threadIdx.x % lanes, begin = index * run;
  const int64_t end = column < width ? lesser(tiles, begin + run) : begin;
  const auto extend = [&](Open& own, int64_t tile) {
    const Open of_tile{{open.states[tile * width + column]}};
    own = tile == begin || open.first_tiles[tile] == tile ? of_tile : own.then(of_tile);
  };
  Open own{};
  for (int64_t tile = begin; tile < end; ++tile) extend(own, tile);
  const int reach = begin < end ? index - static_cast<int>(open.first_tiles[end - 1] / run) : 0;
  merge_open_runs(&merged[0], own, lanes, reach);

  Open entering = index > 0 ? merged[threadIdx.x - lanes] : Open{};
  const Open earlier = entering;
  for (int64_t tile = begin; tile < end; ++tile) {
    use(tile, column, entering);
    extend(own, tile);
    entering = open.first_tiles[tile] < begin ? earlier.then(own) : own;
  }
}

// Calls `use(tile, column, states)` with the merge of all earlier rows of the segment that is open
// where the tile starts.
template <class State, class Use>
void chain_tiles(Stream& stream, const Tiling& tiling, const OpenTiles<State>& open,
                 const Use& use) {
  if (tiling.tiles < 2) return;
  const int runs = static_cast<int>(lesser<int64_t>(tiling.tiles, kChainThreads));
  const int lanes = static_cast<int>(lesser<int64_t>(kChainThreads / runs, tiling.width));
  const Grid grid{ceil_div(tiling.width, lanes), ceil_div(runs * lanes, kWarpSize) * kWarpSize};
  stream.launch(chain_kernel<State, Use>, grid, open, tiling.tiles, tiling.width, lanes,
                ceil_div(tiling.tiles, runs), use);
}

}  // namespace jagged::cuda
