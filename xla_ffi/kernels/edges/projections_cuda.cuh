// The two products of the rows g [N, D] of edge_rows_cuda.cuh that differentiate a projection:
//
//   out [N, K] = g @ projection.T        out [K, D] = rows.T @ g
//
// A block computes a tile of g into shared memory, and multiplies it from there.
#pragma once

#include "kernels/edges/edge_rows_cuda.cuh"
#include "kernels/matmul/sums_cuda.cuh"

namespace jagged::cuda {

// A tile has so many edges, and so many of a projection's rows.
inline constexpr int kTileEdges = 64, kTileDepth = 32;
template <class A>
inline constexpr int kTileColumns = kWarpSize * kPackSize<A>;

template <class A, class Factor>
struct EdgeTile {
  Tile<A, kTileEdges, kTileColumns<A>> g;
  Factor factor;
  Edge edges[kTileEdges];

  // Finds the edges from `first` on. Those from `end` on count as slack. It is a barrier.
  template <class Reader>
  JO_DEVICE void locate(const Reader& reader, int64_t first, int64_t end) {
    __syncthreads();
    if (const int i = threadIdx.x; i < kTileEdges) {
      edges[i] = first + i < end ? reader.locate(first + i) : Edge{0, -1, 0};
    }
    __syncthreads();
  }

  JO_DEVICE bool is_live(int edge) const { return edges[edge].source >= 0; }

  // Computes the columns from `first` on, with zeros from `width` on.
  template <int kCount, class Reader>
  JO_DEVICE void compute(const Reader& reader, int64_t first, int64_t width) {
    constexpr int kAcross = kTileColumns<A> / kCount;
    const int column = threadIdx.x % kAcross * kCount;
    JO_NO_UNROLL
    for (int i = threadIdx.x / kAcross; i < kTileEdges; i += kBlockThreads / kAcross) {
      Pack<A, kCount> values{};
      if (first + column < width) values = reader.template read<kCount>(edges[i], first + column);
      *reinterpret_cast<Word<sizeof values>*>(g[i] + column) =
          bit_cast<Word<sizeof values>>(values);
    }
  }

  // Sets each element of the other factor to `value_at(row, column)`.
  template <class ValueAt>
  JO_DEVICE void set_factor(const ValueAt& value_at) {
    const int column = threadIdx.x % Factor::kColumns;
#pragma unroll 4
    for (int row = threadIdx.x / Factor::kColumns; row < Factor::kRows;
         row += kBlockThreads / Factor::kColumns) {
      factor[row][column] = value_at(row, column);
    }
  }
};

template <class A>
using ProjectionTile = EdgeTile<A, Tile<A, kTileDepth, kTileColumns<A>>>;
template <class A>
using OuterTile = EdgeTile<A, Tile<A, kTileEdges, kTileDepth>>;

// Each block takes a tile of edges, and `kTileDepth` of their results.
template <int kCount, class Reader, class A = typename Reader::Element>
static __global__ void __launch_bounds__(kBlockThreads, sizeof(A) == 4 ? 3 : 2)
    project_back_kernel(const JO_CONSTANT Reader reader, const JO_CONSTANT Optional<A> projection,
                        int64_t depth, unsigned depth_tiles, Pointer<A> out) {
  using Block = PlainSums<A, kTileEdges, kTileDepth, false, true>;
  auto& tile = *dynamic_shared<ProjectionTile<A>>();
  const int64_t first_edge = int64_t{blockIdx.x / depth_tiles} * kTileEdges;
  const int64_t first_row = int64_t{blockIdx.x % depth_tiles} * kTileDepth;
  tile.locate(reader, first_edge, reader.sources.size);
  Block totals;
  JO_NO_UNROLL
  for (int64_t first = 0; first < projection.width; first += kTileColumns<A>) {
    const int columns = static_cast<int>(min<int64_t>(kTileColumns<A>, projection.width - first));
    tile.template compute<kCount>(reader, first, projection.width);
    tile.set_factor([&](int row, int column) {
      const bool is_inside = first_row + row < depth && column < columns;
      return is_inside ? projection.number(first_row + row, first + column) : 0;
    });
    __syncthreads();
    add_summed_product<Block>(totals, tile.g, tile.factor, columns);
    __syncthreads();
  }
  JO_UNROLL
  for (int i = 0; i < Block::kCount; ++i) {
    const int64_t edge = first_edge + totals.row(i), row = first_row + totals.column(i);
    if (edge < reader.sources.size && row < depth) {
      out[edge * depth + row] = tile.is_live(totals.row(i)) ? totals[i] : 0;
    }
  }
}

// out = g @ projection.T. No thread's columns straddle a multiple of `granule`.
template <class Reader, class A = typename Reader::Element>
void project_edge_rows(Stream& stream, const Reader& reader, int64_t granule,
                       const Matrix& projection, const Matrix& out) {
  constexpr int kCount = kPackSize<A>;
  const int64_t depth_tiles = ceil_div(out.width, kTileDepth);
  stream.launch(
      granule % kCount == 0 ? project_back_kernel<kCount, Reader> : project_back_kernel<1, Reader>,
      {ceil_div(out.rows, kTileEdges) * depth_tiles, kBlockThreads, sizeof(ProjectionTile<A>)},
      reader, Optional<A>(projection), out.width, static_cast<unsigned>(depth_tiles),
      out.pointer<A>());
}

struct OuterShape {
  int64_t depth, width, edges_each;
  unsigned strips, pieces;  // A piece is a tile of the result.
};

// A split-K product: each block computes one piece of rows.T @ g over one part of the edges.
template <int kCount, class Reader, class A = typename Reader::Element>
static __global__ void __launch_bounds__(kBlockThreads, 2)
    outer_products_kernel(const JO_CONSTANT Reader reader, const JO_CONSTANT Optional<A> rows,
                          OuterShape shape, Pointer<double> out) {
  using Block = PlainSums<A, kTileDepth, kTileColumns<A>, true, false>;
  auto& tile = *dynamic_shared<OuterTile<A>>();
  const int64_t part = blockIdx.x / shape.pieces;
  const unsigned piece = blockIdx.x % shape.pieces;
  const int64_t first_column = int64_t{piece % shape.strips} * kTileColumns<A>;
  const int64_t first_row = int64_t{piece / shape.strips} * kTileDepth;
  const int64_t end = min(reader.sources.size, (part + 1) * shape.edges_each);
  double totals[Block::kCount] = {};
  JO_NO_UNROLL
  for (int64_t first = part * shape.edges_each; first < end; first += kTileEdges) {
    tile.locate(reader, first, end);
    tile.template compute<kCount>(reader, first_column, shape.width);
    tile.set_factor([&](int edge, int row) {
      const bool is_read = tile.is_live(edge) && first_row + row < shape.depth;
      return is_read ? rows.number(first + edge, first_row + row) : 0;
    });
    __syncthreads();
    add_summed_product<Block>(totals, tile.factor, tile.g, kTileEdges);
  }
  const Block places;
  JO_UNROLL
  for (int i = 0; i < Block::kCount; ++i) {
    const int64_t row = first_row + places.row(i), column = first_column + places.column(i);
    if (row < shape.depth && column < shape.width) {
      out[(part * shape.depth + row) * shape.width + column] = totals[i];
    }
  }
}

// out = rows.T @ g, in the type of the sums. No thread's columns straddle a multiple of `granule`.
template <class Reader, class A = typename Reader::Element>
void sum_outer_products(Stream& stream, const Reader& reader, int64_t granule, const Matrix& rows,
                        const Matrix& out) {
  constexpr int kCount = kPackSize<A>;
  const int64_t count = reader.sources.size, size = out.rows * out.width;
  const int64_t strips = ceil_div(out.width, kTileColumns<A>);
  const int64_t pieces = strips * ceil_div(out.rows, kTileDepth);
  const int64_t part_edges = max<int64_t>(4 * kTileEdges, ceil_div(count, ceil_div(512, pieces)));
  const int64_t parts = ceil_div(count, part_edges);
  const auto totals = stream.scratch<double>(parts * size);
  stream.launch(granule % kCount == 0 ? outer_products_kernel<kCount, Reader>
                                      : outer_products_kernel<1, Reader>,
                {parts * pieces, kBlockThreads, sizeof(OuterTile<A>)}, reader, Optional<A>(rows),
                {out.rows, out.width, part_edges, static_cast<unsigned>(strips),
                 static_cast<unsigned>(pieces)},
                totals);
  const auto sums = out.pointer<A>();
  for_each(stream, size, [=] __device__(int64_t i) {
    double total = 0;
#pragma unroll 16
    for (int64_t part = 0; part < parts; ++part) total += totals[part * size + i];
    sums[i] = static_cast<A>(total);
  });
}

}  // namespace jagged::cuda
