// What contract_rectified, contract_filter and gather_add share on CUDA. Each computes a row
// g[e, :] for every live edge, in registers. A kernel here writes it. Sweeps, `sum_heads` and
// the products of projections_cuda.cuh can read it too.
#pragma once

#include "kernels/edges/edges_cuda.cuh"
#include "kernels/matmul/stored.h"

namespace jagged::cuda {

template <class A>
struct Optional : WideningReader<A> {
  int64_t width;  // 0 if the operand is absent.

  explicit Optional(const Matrix& matrix) : WideningReader<A>(matrix), width(matrix.width) {}

  JO_DEVICE A number(int64_t row, int64_t column) const {
    return this->template read<1>(row, column)[0];
  }

  template <int kCount>
  JO_DEVICE void add_to(Pack<A, kCount>& sum, int64_t row, int64_t column, A factor = 1) const {
    const auto values = this->template read<kCount>(row, column);
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) sum.elements[i] += values[i] * factor;
  }
};

struct Edge {
  int64_t number, source, target;  // The source of a slack edge is -1.
};

// Adds rows[e], or rows[e] @ projection.
template <class A>
struct ProjectedReader {
  Optional<A> rows, projection;

  ProjectedReader(const Matrix& rows, const Matrix& projection)
      : rows(rows), projection(projection) {}

  template <int kCount>
  JO_DEVICE void add_to(Pack<A, kCount>& sum, const Edge& edge, int64_t column) const {
    if (!projection.width) {
      if (rows.width) rows.add_to(sum, edge.number, column);
    } else if (rows.dtype == kStoredAs<A> && projection.dtype == kStoredAs<A>) {
      // With no branch on the dtypes, several loads can be in flight.
      const A* factor = follow<const A>(rematerialize(rows.data)) + edge.number * rows.stride;
      const A* line = follow<const A>(rematerialize(projection.data)) + column;
#pragma unroll 4
      for (const A* end = factor + rows.width; factor < end; ++factor, line += projection.stride) {
        const auto values = load<kCount>(line);
        JO_UNROLL
        for (int i = 0; i < kCount; ++i) sum.elements[i] += values[i] * *factor;
      }
    } else {
      JO_NO_UNROLL
      for (int64_t k = 0; k < rows.width; ++k) {
        projection.add_to(sum, k, column, rows.number(edge.number, k));
      }
    }
  }
};

template <class A>
struct AddendReader {
  Optional<A> a, b;
  ProjectedReader<A> projected;

  explicit AddendReader(const Addends& given)
      : a(given.a), b(given.b), projected(given.rows, given.projection) {}

  template <int kCount>
  JO_DEVICE Pack<A, kCount> read(const Edge& edge, int64_t column) const {
    Pack<A, kCount> sum{};
    if (a.width) a.add_to(sum, edge.source, column);
    if (b.width) b.add_to(sum, edge.target, column);
    projected.add_to(sum, edge, column);
    return sum;
  }
};

// Reads g: what `rows.read` gives for a live edge, and 0 for a slack one. If the targets are
// offsets, only edges inside them may be read, and their target is not looked up.
template <class A, class Rows>
struct EdgeRowReader {
  using Element = A;
  using Place = Edge;
  template <int kCount>
  using Staged = Pack<A, kCount>;
  static constexpr int kMaxBlocksPerSm = sizeof(A) == 4 ? 4 : 2;

  Rows rows;
  Index sources, targets;
  int64_t source_count, target_count;

  EdgeRowReader(const Rows& rows, const EdgeEnds& ends)
      : rows(rows),
        sources(ends.source.array),
        targets(ends.target.is_offsets() ? Index{} : ends.target.array),
        source_count(ends.source.segments),
        target_count(ends.target.segments) {}

  JO_DEVICE Edge locate(int64_t edge) const {
    const int64_t source = sources[edge], target = targets.size ? targets[edge] : 0;
    return {edge, is_within(source, source_count) && is_within(target, target_count) ? source : -1,
            target};
  }

  template <int kCount>
  JO_DEVICE Pack<A, kCount> read(const Edge& edge, int64_t column) const {
    return edge.source < 0 ? Pack<A, kCount>{} : rows.template read<kCount>(edge, column);
  }

  template <int kCount>
  JO_DEVICE Pack<A, kCount> read(int64_t edge, int64_t column) const {
    return read<kCount>(locate(edge), column);
  }

  template <int kCount>
  JO_DEVICE void stage(Staged<kCount>* to, const Edge& edge, int64_t column) const {
    *to = read<kCount>(edge, column);
  }

  template <int kCount>
  JO_DEVICE Staged<kCount> values(const Staged<kCount>& staged, const Edge&, int64_t) const {
    return staged;
  }
};

template <class T, class A, int kCount>
JO_DEVICE void store_rounded(const Matrix& out, int64_t element, const Pack<A, kCount>& values) {
  Pack<T, kCount> rounded;
  JO_UNROLL
  for (int i = 0; i < kCount; ++i) rounded.set(i, values[i]);
  store(out.as<T>() + element, rounded);
}

// A group of `lanes` adjacent threads writes the row of one edge.
template <int kCount, class Reader, class A = typename Reader::Element>
static __global__ void __launch_bounds__(kBlockThreads, 2)
    write_edge_rows_kernel(const JO_CONSTANT Reader reader, int lanes,
                           const JO_CONSTANT Matrix out) {
  const int64_t number = global_thread() >> (31 - __clz(lanes));
  if (number >= out.rows) return;
  const Edge edge = reader.locate(number);
  JO_NO_UNROLL
  for (int64_t column = (threadIdx.x & (lanes - 1)) * kCount; column < out.width;
       column += lanes * kCount) {
    const auto values = reader.template read<kCount>(edge, column);
    const int64_t element = number * out.width + column;
    if (out.dtype == DType::kFloat16) {
      store_rounded<Float16>(out, element, values);
    } else if (out.dtype == DType::kBFloat16) {
      store_rounded<BFloat16>(out, element, values);
    } else if (sizeof(A) == 8 && out.dtype == DType::kFloat32) {
      store_rounded<float>(out, element, values);
    } else {
      store_rounded<A>(out, element, values);
    }
  }
}

// out[e, :] = g[e, :]. No thread's columns straddle a multiple of `granule`.
template <class Reader>
void write_edge_rows(Stream& stream, const Reader& reader, int64_t granule, const Matrix& out) {
  constexpr int kCount = kPackSize<typename Reader::Element>;
  const bool packs = granule % kCount == 0;
  const auto writes = static_cast<uint64_t>(packs ? out.width / kCount : out.width);
  const int lanes = static_cast<int>(std::bit_ceil(min<uint64_t>(writes, kWarpSize)));
  stream.launch(packs ? write_edge_rows_kernel<kCount, Reader> : write_edge_rows_kernel<1, Reader>,
                {ceil_div(out.rows * lanes, kBlockThreads)}, reader, lanes, out);
}

}  // namespace jagged::cuda
