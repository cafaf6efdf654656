// contract_rectified on CUDA. Let g[e, :] be edge e's gate times its given factors (see
// rectified.h). The result depends on the free factor:
//
//   a           out[v, :] = sum of g[e, :] over the edges from v    a sweep, by source
//   b, scales   out[s, :] = sum of g[e, :] over the edges into s    a sweep, by target
//   rows        out[e, :] = g[e, :], or g[e, :] @ projection.T      a warp for each edge, or tiles
//   projection  out = rows.T @ g                                    split over edges, then a sum
//   weights     out[e, h] = sum of g[e, :] over head h              up to a warp for each head
//
// In a sweep, blocks take equal chunks of the edges in CSR order; see shared/sweep_cuda.cuh.
#include "kernels/edges/projections_cuda.cuh"
#include "kernels/edges/rectified.h"
#include "kernels/segment/reduce_cuda.cuh"

namespace jagged::cuda {
namespace {

using Args = ContractRectified;

// Reads g: an edge's gate times its given factors.
template <class A>
struct GatedRows {
  AddendReader<A> gate, term;
  Optional<A> scales, weights;
  Heads heads;
  A slope;
  bool has_term, own_term;

  explicit GatedRows(const Args& args)
      : gate(args.gate),
        term(args.term),
        scales(args.scales),
        weights(args.weights),
        heads(args.heads, args.width),
        slope(static_cast<A>(args.slope)),
        has_term(args.has_term()),
        own_term(args.own_term) {}

  template <int kCount>
  JO_DEVICE Pack<A, kCount> read(const Edge& edge, int64_t column) const {
    Pack<A, kCount> values{};
    const Pack<A, kCount> preactivation = gate.template read<kCount>(edge, column);
    const A weight = weights.width ? weights.number(edge.number, heads.of(column)) : 1;
    Pack<A, kCount> factors{}, terms = preactivation;
    if (scales.width) factors = scales.template read<kCount>(edge.target, column);
    if (has_term && !own_term) terms = term.template read<kCount>(edge, column);
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const A value = weight * (scales.width ? factors[i] : 1) * (has_term ? terms[i] : 1);
      values.set(i, gated(preactivation[i], slope, value));
    }
    return values;
  }
};

template <class A>
void contract(Stream& stream, const Args& args) {
  const EdgeRowReader<A, GatedRows<A>> reader(GatedRows<A>(args), args.edges);
  const Heads& heads = reader.rows.heads;
  if (args.free == Args::kWeights) {
    sum_heads(stream, reader, args.edges.target, heads, args.out.pointer<A>());
  } else if (args.free == Args::kProjection) {
    sum_outer_products(stream, reader, heads.width, args.term.rows, args.out);
  } else if (args.free != Args::kRows) {
    const Ordering ordering =
        group(stream, args.free == Args::kA ? args.edges.source : args.edges.target);
    const StatisticWriter<A> writer{{Reduce::kSum, args.out, {}}};
    reduce_segments<Sum<A>>(stream, ordering, reader, writer, args.width, heads.width);
  } else if (args.term.projection.width) {
    project_edge_rows(stream, reader, heads.width, args.term.projection, args.out);
  } else {
    write_edge_rows(stream, reader, heads.width, args.out);
  }
}

}  // namespace

JO_CUDA_KERNEL(contract_rectified_v1) {
  const Args args(call);
  if (args.is_trivial()) return stream.set_bytes(args.out.data, 0, call.out.bytes());
  args.out.dtype == DType::kFloat64 ? contract<double>(stream, args)
                                    : contract<float>(stream, args);
}

}  // namespace jagged::cuda
