// The row-wise pass that follows a reduction, as in softmax. Rows are visited in their own order.
//
// A `Map` has `apply<kCount>(segment, column, values)`. It gets what the `Reader` read of a row
// (see tiles_cuda.cuh), and returns that `Pack` of the result. Slack is not read, and gets 0.
// It says how many `kResidentBlocks` leave it enough registers.
#pragma once

#include "kernels/shared/move_cuda.cuh"
#include "kernels/shared/row_segments_cuda.cuh"

namespace jagged::cuda {

template <int kCount, class T, class Reader, class Map>
static __global__ void __launch_bounds__(kBlockThreads, Map::kResidentBlocks)
    map_rows_kernel(RowTiles tiles, RowSegments row_segments, Reader reader, Map map, T* out) {
  __shared__ int64_t segments[RowTiles::kUnits];
  const RowTiles::Tile tile = tiles.of_block();
  const auto segment_of = row_segments.for_rows(tile.first_row, tile.first_row + tile.rows);
  for (int row = threadIdx.x; row < tile.rows; row += kBlockThreads) {
    segments[row] = segment_of(tile.first_row + row);
  }
  __syncthreads();

  constexpr int kInFlight = 2;
  const unsigned row_packs = tile.row_units, packs = tile.rows * row_packs;
  T* to = out + (tile.first_row * tiles.row_units + tile.first_unit) * kCount;
  JO_NO_UNROLL
  for (unsigned first = threadIdx.x; first < packs; first += kInFlight * kBlockThreads) {
    int64_t segment[kInFlight], column[kInFlight];
    decltype(reader.template read<kCount>(0, 0)) held[kInFlight];
    JO_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned pack = first + i * kBlockThreads, row = pack / row_packs;
      segment[i] = pack < packs ? segments[row] : -1;
      column[i] = (tile.first_unit + pack % row_packs) * kCount;
      if (segment[i] >= 0) held[i] = reader.template read<kCount>(tile.first_row + row, column[i]);
    }
    JO_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const unsigned pack = first + i * kBlockThreads;
      Pack<T, kCount> result{};
      if (segment[i] >= 0) result = map.template apply<kCount>(segment[i], column[i], held[i]);
      if (pack < packs) store(to + pack * kCount, result);
    }
  }
}

// `out` holds T. No read straddles a multiple of `granule` columns, which divides its width.
template <class T, class Reader, class Map>
void map_rows(Stream& stream, const RowSegments& segments, const Reader& reader, const Map& map,
              const Matrix& out, int64_t granule = 0) {
  constexpr int kCount = kPackSize<T>;
  const bool packs = out.width % kCount == 0 && granule % kCount == 0;
  const RowTiles tiles(out.rows, packs ? out.width / kCount : out.width);
  stream.launch(
      packs ? map_rows_kernel<kCount, T, Reader, Map> : map_rows_kernel<1, T, Reader, Map>,
      {tiles.blocks()}, tiles, segments, reader, map, out.as<T>());
}

}  // namespace jagged::cuda
