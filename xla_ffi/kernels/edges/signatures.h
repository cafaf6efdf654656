// The kernels that work edge by edge, without building a row for each: operands and index logic,
// for every back end. An edge joins a row of a table, its source, to a segment, its target.
//
// Rows are cut into `heads` equal parts, and an edge has one weight for each.
#pragma once

#include "declared/contract_winners_v1.h"
#include "declared/gather_dot_v1.h"
#include "declared/gather_reduce_v2.h"
#include "kernels/segment/signatures.h"

namespace jagged {

// An edge is live unless either end is slack, and only a live edge can hold bad data. The source is
// always ids; where the target is offsets, edges outside them are slack.
struct EdgeEnds {
  Grouping source, target;

  static EdgeEnds read(const auto& call, int64_t sources, int64_t targets) {
    const int64_t count = call.source.array.index().size;
    const EdgeEnds edges{call.source.of(count, sources), call.target.of(count, targets)};
    expect(!edges.source.is_offsets(), "sources given by ids");
    return edges;
  }

  JO_SHARED int64_t count() const { return source.rows; }

  // For an edge that is inside the target's offsets, if it has them.
  JO_SHARED bool is_slack(int64_t edge) const {
    return source.is_slack(source.array[edge]) ||
           (!target.is_offsets() && target.is_slack(target.array[edge]));
  }
};

inline void expect_weights(const Matrix& weights, const EdgeEnds& edges, const Matrix& table) {
  expect(weights.rows == edges.count() && weights.dtype == table.dtype &&
             (weights.width > 0 ? table.width % weights.width == 0 : table.width == 0),
         "a weight for each edge and head, of the table's dtype");
}

// (table [V, D], source, target[, weights [N, heads]]) -> [S, D]: `reduce` over each target's
// edges of weight * table[source].
struct GatherReduce {
  Matrix table, weights;
  Statistic statistic;
  EdgeEnds edges;
  bool weighted;

  explicit GatherReduce(const declared::gather_reduce_v2& call)
      : table(call.table.matrix()),
        statistic(Statistic::read(call.reduce, call.fill, call.out.matrix())),
        edges(EdgeEnds::read(call, table.rows, statistic.out.rows)),
        weighted(call.weights != nullptr) {
    expect(statistic.out.has_rows_like(table), "rows of one width and dtype");
    expect(statistic.is_plain() && statistic.reduce != Reduce::kProd, "sum, mean, min or max");
    if (!weighted) return;
    weights = call.weights->matrix();
    expect_weights(weights, edges, table);
  }
};

// (a [V, D], source, target, b [S, D]) -> [N, heads]: a[source] . b[target], head by head.
struct GatherDot {
  Matrix a, b, out;
  EdgeEnds edges;

  explicit GatherDot(const declared::gather_dot_v1& call)
      : a(call.a.matrix()),
        b(call.b.matrix()),
        out(call.out.matrix()),
        edges(EdgeEnds::read(call, a.rows, b.rows)) {
    expect(a.has_rows_like(b), "rows of one width and dtype");
    expect(!edges.target.is_offsets(), "targets given by ids");
    expect_weights(out, edges, a);
  }
};

// The derivatives of gather_reduce's min and max, of every order.
//
// `table` and `weights` decide which edges win each column of their target: the `largest` products
// or the smallest. With share = 1 / winners for those, and 0 for the rest, consider the sum of
//     share[edge, column] * factors[0][source, column] * factors[1][target, column] *
//     factors[2][edge]
// The result is its gradient by the factor `free`, and the operands are
// (table [V, D], source, target, weights [N, heads], the other two factors in order).
// The winners are found anew, so that both sides of the comparison come from the same buffers.
struct ContractWinners {
  enum Factor { kBySource, kByTarget, kByEdge };
  Matrix table, weights, factors[3];
  EdgeEnds edges;
  Factor free;
  bool largest;

  explicit ContractWinners(const declared::contract_winners_v1& call)
      : table(call.table.matrix()), weights(call.weights.matrix()), largest(call.largest) {
    free = static_cast<Factor>(call.free);
    factors[free] = call.out.matrix();
    factors[free == kBySource ? kByTarget : kBySource] = call.first.matrix();
    factors[free == kByEdge ? kByTarget : kByEdge] = call.second.matrix();
    edges = EdgeEnds::read(call, table.rows, factors[kByTarget].rows);
    expect(!edges.target.is_offsets(), "targets given by ids");
    expect_weights(weights, edges, table);
    expect(factors[kBySource].is_like(table) && factors[kByTarget].has_rows_like(table) &&
               factors[kByEdge].is_like(weights),
           "factors like the table, the result and the weights");
  }

  const Matrix& out() const { return factors[free]; }
};

}  // namespace jagged
