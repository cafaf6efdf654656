// The checked operands of the edge kernels, for every back end. These are sparse-dense products
// (SpMM and SDDMM) that never store a row for each edge.
//
// An edge joins a row of a table, its source, to a segment, its target. V counts sources, S targets
// and N edges. A row's D columns are cut into `heads` equal parts, and an edge has one weight for
// each head.
#pragma once

#include "declared/contract_winners_v1.h"
#include "declared/gather_add_v1.h"
#include "declared/gather_dot_v1.h"
#include "declared/gather_reduce_v2.h"
#include "kernels/segment/signatures.h"

namespace jagged {

// An edge list. An edge is live unless either end is slack, and only a live edge can be bad data.
// Sources are always given as ids. If targets are given as offsets, edges outside them are slack.
struct EdgeEnds {
  Grouping source, target;

  static EdgeEnds read(const auto& call, int64_t sources, int64_t targets) {
    const int64_t count = call.source.array.index().size;
    EdgeEnds edges{call.source.of(count, sources), call.target.of(count, targets)};
    Prepared &from = edges.source.prepared, &to = edges.target.prepared;
    from.has_edges = to.has_edges = from.has_edges && to.has_edges;
    expect(!edges.source.is_offsets(), "sources given by ids");
    return edges;
  }

  JO_HOST_DEVICE int64_t count() const { return source.rows; }
  bool are_prepared() const { return target.prepared.has_edges; }

  // If the targets are offsets, the edge must lie inside them.
  JO_HOST_DEVICE bool is_slack(int64_t edge) const {
    return source.is_slack(source.array[edge]) ||
           (!target.is_offsets() && target.is_slack(target.array[edge]));
  }
};

inline bool is_float(DType dtype) { return dtype >= DType::kFloat16 && dtype <= DType::kFloat64; }

// The dtype in which the ops combine arrays of these two dtypes.
inline DType promoted(DType a, DType b) {
  if (a == b) return a;
  expect(is_float(a) && is_float(b), "arrays of one dtype, or all floats");
  return a == DType::kFloat64 || b == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// Calls `body(std::type_identity<Reader>{})` with a back end's reader. That is `Plain` for tables
// of `dtype`, or, if dtypes are mixed, `Widening` for any tables that accumulate in `dtype`.
template <template <class> class Plain, template <class> class Widening, class Body>
void dispatch_reader(DType dtype, bool is_mixed_dtype, const Body& body) {
  if (!is_mixed_dtype) {
    return dispatch_float(dtype, [&]<class T>(T) { body(std::type_identity<Plain<T>>{}); });
  }
  dtype == DType::kFloat64 ? body(std::type_identity<Widening<double>>{})
                           : body(std::type_identity<Widening<float>>{});
}

inline void expect_weights(const Matrix& weights, const EdgeEnds& edges, const Matrix& table) {
  expect(weights.rows == edges.count() && weights.dtype == promoted(table.dtype, weights.dtype) &&
             (weights.width > 0 ? table.width % weights.width == 0 : table.width == 0),
         "a weight for each edge and head, of the table's dtype or a wider one");
}

// (table [V, D], source, target[, weights [N, heads]]) -> [S, D]: `reduce` over each target's edges
// of weight * table[source]. Floats are widened as they are read, and rounded once to the result's
// dtype.
//
// Weights that were prepared with the edges are stored twice in one array of 2N rows, sorted by
// target and by source, so that neither the forward nor the backward pass permutes them.
// `sorted_copy` says which copy is sorted by this call's targets: 1 for the first, 2 for the
// second, and 0 for ordinary weights.
struct GatherReduce {
  // `table` is `stored` with complex numbers viewed as reals. Rows are read through `IndexedRows`.
  Matrix stored, table, weights;
  Statistic statistic;
  EdgeEnds edges;
  bool weighted;

  explicit GatherReduce(const declared::gather_reduce_v2& call)
      : stored(call.table.matrix()),
        table(stored.as_reals()),
        statistic(Statistic::read(call.reduce, call.fill, call.out.matrix())),
        edges(EdgeEnds::read(call, table.rows, statistic.out.rows)),
        weighted(call.weights != nullptr) {
    expect(statistic.out.width == table.width && call.out.shape[1] == stored.width,
           "rows of one width");
    expect(statistic.is_plain() && statistic.reduce != Reduce::kProd, "sum, mean, min or max");
    statistic.terms = table.dtype;
    const int64_t sorted_copy = call.kept_half;  // Saved programs have the older name.
    expect(sorted_copy == 0 || (weighted && (sorted_copy == 1 || sorted_copy == 2)),
           "a sorted copy of the weights that exists");
    if (weighted) {
      weights = call.weights->matrix();
      if (sorted_copy != 0) {
        expect(edges.are_prepared() && weights.rows == 2 * edges.count(),
               "kept weights with prepared edges, in two orders");
        weights.rows = edges.count();
        if (sorted_copy == 2 && weights.span() > 0)
          weights.data = pointer_cast<void>(weights.data, weights.rows * weights.stride_bytes());
      }
      expect_weights(weights, edges, stored);
      expect(stored.dtype == table.dtype, "no weights for complex numbers");
      if (weights.dtype == DType::kFloat64) statistic.terms = DType::kFloat64;
    }
    expect(promoted(statistic.terms, statistic.out.dtype) != DType::kFloat64 ||
               statistic.terms == DType::kFloat64,
           "a result no wider than the sums");
    // With sources and weights both in CSR order, nothing is indexed by edge, so the order is
    // dropped.
    if (edges.are_prepared() && (!weighted || sorted_copy != 0)) edges.target.prepared.order = {};
  }

  // Whether the table is narrower than float64 but accumulates in it, because the weights are
  // float64.
  bool is_mixed() const { return table.dtype != statistic.terms; }
};

// (a [V, D], source, target, b [S, D]) -> [N, heads]: the dot product of a[source] and b[target]
// within each head.
struct GatherDot {
  Matrix a, b, out;
  EdgeEnds edges;

  explicit GatherDot(const declared::gather_dot_v1& call)
      : a(call.a.matrix()),
        b(call.b.matrix()),
        out(call.out.matrix()),
        edges(EdgeEnds::read(call, a.rows, b.rows)) {
    expect(a.width == b.width && out.dtype == promoted(a.dtype, b.dtype),
           "rows of one width, and a result of their common dtype");
    expect(!edges.target.is_offsets(), "targets given by ids");
    expect_weights(out, edges, a);
  }

  bool is_mixed() const { return a.dtype != b.dtype; }
};

// They give edge e the row a[source[e]] + b[target[e]] + rows[e] @ projection. A matrix with no
// columns is absent. Without a projection, `rows` are added as they are.
struct Addends {
  Matrix a, b, rows, projection;
};

// (source, target[, a [V, D]][, b [S, D]][, rows [N, D]]) -> [N, D]: the sum of each edge's
// addends.
struct GatherAdd {
  Addends addends;
  Matrix out;
  EdgeEnds edges;
  bool is_mixed = false;

  explicit GatherAdd(const declared::gather_add_v1& call)
      : out(call.out.matrix()), edges(EdgeEnds::read(call, call.sources, call.segments)) {
    expect(edges.are_prepared(), "prepared edges");
    expect(is_float(out.dtype) && out.rows == edges.count(), "a row of floats for each edge");
    const auto read = [&](const Array* array, int64_t rows) {
      if (!array) return Matrix{};
      const Matrix matrix = array->matrix();
      expect(matrix.rows == rows && matrix.width == out.width &&
                 promoted(matrix.dtype, out.dtype) == out.dtype,
             "a row like the result's, and no wider, for each source, target or edge");
      is_mixed |= matrix.dtype != out.dtype;
      return matrix;
    };
    addends = {
        read(call.a, call.sources), read(call.b, call.segments), read(call.rows, out.rows), {}};
  }
};

// The derivatives of gather_reduce's min and max, of every order.
//
// The winners of a target's column are the edges whose weights * table[source] is the `largest`, or
// the smallest. Let share[e, d] be 1 / (number of winners) for a winner, and 0 otherwise. Consider
//
//   L = sum over e, d of share[e, d] * factors[0][source[e], d] * factors[1][target[e], d] *
//                        factors[2][e, head of d]
//
// The result is its gradient with respect to the factor `free`. The operands are (table [V, D],
// source, target, weights [N, heads], the other two factors in order). The winners are recomputed
// rather than saved, so that both sides of the comparison come from the same buffers.
struct ContractWinners {
  enum Factor { kBySource, kByTarget, kByEdge };
  Matrix table, weights, factors[3];
  EdgeEnds edges;
  Factor free;
  bool largest, ties_with_zero;

  explicit ContractWinners(const declared::contract_winners_v1& call)
      : table(call.table.matrix()),
        weights(call.weights.matrix()),
        largest(call.largest),
        ties_with_zero(call.ties_with_zero) {
    free = static_cast<Factor>(call.free);
    factors[free] = call.out.matrix();
    factors[free == kBySource ? kByTarget : kBySource] = call.first.matrix();
    factors[free == kByEdge ? kByTarget : kByEdge] = call.second.matrix();
    edges = EdgeEnds::read(call, table.rows, factors[kByTarget].rows);
    expect(!edges.target.is_offsets(), "targets given by ids");
    expect_weights(weights, edges, table);
    expect(factors[kBySource].is_like(table) && factors[kByTarget].width == table.width &&
               factors[kByTarget].dtype == weights.dtype && factors[kByEdge].is_like(weights),
           "factors like the table, the result and the weights");
  }

  const Matrix& out() const { return factors[free]; }
  Statistic sum() const { return {Reduce::kSum, out(), {}, 0, weights.dtype}; }
  bool is_mixed() const { return table.dtype != weights.dtype; }
};

}  // namespace jagged
