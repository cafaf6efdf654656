// contract_rectified on the CPU. Let g[e, :] be edge e's gate times its given factors (see
// rectified.h). The result depends on the free factor:
//
//   a           out[v, :] = sum of g[e, :] over the edges from v    CSR by source
//   b, scales   out[s, :] = sum of g[e, :] over the edges into s    CSR by target
//   rows        out[e, :] = g[e, :], or g[e, :] @ projection.T      ranges of edges
//   projection  out = rows.T @ g                                    ranges of edges, then a sum
//   weights     out[e, h] = sum of g[e, :] over head h              ranges of edges in CSR order
//
// The last column says how threads divide the work. g is computed as needed, a few rows at a time.
#include "kernels/edges/edge_rows_cpu.h"
#include "kernels/edges/gated_rows_cpu.h"
#include "kernels/edges/readers_cpu.h"

namespace jagged::cpu {
namespace {

using Args = ContractRectified;

// Visits the edges in CSR order, so that only the sources' rows are read at random.
template <class A>
void write_head_sums(Pool& pool, const GatedCall<A>& call) {
  const Args& args = call.args;
  const Edges edges = group_edges(pool, args.edges);
  const int64_t heads = args.heads, width = args.width / heads;
  A* const out = args.out.as<A>();
  for_sorted_edges(pool, edges, args.out, 2 * call.width * sizeof(A), [&](const auto& for_each) {
    const GatedRows<A> rows(call);
    const auto prefetch = [&](int64_t source, int64_t edge)
                              JO_INLINE { rows.prefetch_source(source), rows.prefetch_edge(edge); };
    if (rows.plain() && width % kLanes<A> == 0) {
      PlainGatedRows<A> plain = *rows.plain();
      plain.has_term = true;  // It is so already, but the compiler cannot tell.
      return for_each(
          [=](int64_t source, int64_t target, int64_t edge) JO_INLINE {
            write_sums_of_heads(heads, width, out + edge * heads, [&](int64_t at) JO_INLINE {
              return plain(source, target, edge, at, 1);
            });
          },
          prefetch);
    }
    const Scratch<A> row(call.width + kLanes<A>);
    std::fill_n(&row[call.width], kLanes<A>, 0);
    for_each(
        [&](int64_t source, int64_t target, int64_t edge) JO_INLINE {
          rows.template write<false>(source, target, edge, row.data());
          write_sums_of_heads(heads, width, out + edge * heads,
                              [&](int64_t at) JO_INLINE { return load(&row[at]); });
        },
        prefetch);
  });
}

template <class A>
void contract(Pool& pool, const Args& args) {
  using Maker = GatedRows<A>;
  const GatedCall<A> call{args};
  if (args.free == Args::kWeights) return write_head_sums(pool, call);
  if (args.free == Args::kProjection) {
    return sum_outer_products<A, Maker>(pool, call, args.edges, args.term.rows, args.out);
  }
  if (args.free == Args::kRows) {
    return write_edge_rows<A, Maker>(pool, call, args.edges, args.term.projection, args.out);
  }
  sum_edge_rows<A, Maker>(pool, call, args.edges, args.free == Args::kA, args.out);
}

}  // namespace

JO_CPU_KERNEL(contract_rectified_v1) {
  const Args args(call);
  if (args.is_trivial()) return fill_rows(pool, args.out, 0, args.out.rows, {});
  args.out.dtype == DType::kFloat64 ? contract<double>(pool, args) : contract<float>(pool, args);
}

}  // namespace jagged::cpu
