// contract_filter on CUDA. Let g[e, :] be the product of edge e's given factors (see filter.h). The
// result depends on the free factor:
//
//   b           out[s, :] = sum of g[e, :] over the edges into s    a sweep, by target
//   rows        out[e, :] = g[e, :], or g[e, :] @ projection.T      a warp for each edge, or tiles
//   projection  out = rows.T @ g                                    split over edges, then a sum
//   weights     out[e, h] = sum of g[e, :] over head h              up to a warp for each head
//
// A thread computes the columns of the filter that it needs, in registers.
#include "kernels/edges/filter.h"
#include "kernels/edges/projections_cuda.cuh"
#include "kernels/segment/reduce_cuda.cuh"

namespace jagged::cuda {
namespace {

using Args = ContractFilter;

template <class A>
struct FilterProducts {
  Optional<A> a, b, weights;
  ProjectedReader<A> filter;
  Heads heads;
  bool has_filter, shares_filter;

  explicit FilterProducts(const Args& args)
      : a(args.a),
        b(args.b),
        weights(args.weights),
        filter(args.rows, args.projection),
        heads(args.heads, args.a.width),
        has_filter(args.has_filter()),
        shares_filter(args.filter_width < args.a.width) {}

  template <int kCount>
  JO_DEVICE Pack<A, kCount> read(const Edge& edge, int64_t column) const {
    Pack<A, kCount> values{};
    if (has_filter) {
      filter.add_to(values, edge, shares_filter ? column - heads.of(column) * heads.width : column);
      return times_others(values, edge, column);
    }
    Pack<A, kCount> ones;
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) ones.set(i, 1);
    JO_NO_UNROLL
    for (; column < a.width; column += shares_filter ? heads.width : a.width) {
      const Pack<A, kCount> terms = times_others(ones, edge, column);
      JO_UNROLL
      for (int i = 0; i < kCount; ++i) values.elements[i] += terms[i];
    }
    return values;
  }

  template <int kCount>
  JO_DEVICE Pack<A, kCount> times_others(Pack<A, kCount> values, const Edge& edge,
                                         int64_t column) const {
    const A weight = weights.width ? weights.number(edge.number, heads.of(column)) : 1;
    const auto left = a.template read<kCount>(edge.source, column);
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) values.elements[i] *= left[i] * weight;
    if (!b.width) return values;
    const auto right = b.template read<kCount>(edge.target, column);
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) values.elements[i] *= right[i];
    return values;
  }
};

template <class A>
void contract(Stream& stream, const Args& args, const EdgeEnds& ends) {
  const EdgeRowReader<A, FilterProducts<A>> reader{FilterProducts<A>(args), ends};
  const Heads& heads = reader.rows.heads;
  if (args.free == Args::kB) {
    const ConvertingWriter<A> writer{{Reduce::kSum, args.out, {}}};
    reduce_segments<Sum<A>>(stream, group(stream, ends.target), reader, writer, args.a.width,
                            heads.width);
  } else if (args.free == Args::kWeights) {
    sum_heads(stream, reader, ends.target, heads, args.out.pointer<A>());
  } else if (args.free == Args::kProjection) {
    sum_outer_products(stream, reader, heads.width, args.rows, args.out);
  } else if (args.projection.width) {
    project_edge_rows(stream, reader, heads.width, args.projection, args.out);
  } else {
    write_edge_rows(stream, reader, heads.width, args.out);
  }
}

}  // namespace

JO_CUDA_KERNEL(contract_filter_v1) {
  Args args(call);
  EdgeEnds ends = args.edges;
  if (!ends.are_prepared()) ends.target = live_targets(stream, ends);
  if (args.is_zero) return stream.set_bytes(args.out.data, 0, call.out.bytes());
  const IndexedRows packed = index_rows(stream, args.a, ends.source.array);
  args.a = packed.table;
  ends.source.array = packed.rows, ends.source.segments = packed.table.rows;
  args.sums == DType::kFloat64 ? contract<double>(stream, args, ends)
                               : contract<float>(stream, args, ends);
}

}  // namespace jagged::cuda
