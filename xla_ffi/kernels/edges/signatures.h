// The kernels that work edge by edge, without building a row for each: operands and index logic,
// for every back end. An edge joins a row of a table, its source, to a segment, its target.
//
// Rows are cut into `heads` equal parts, and an edge has one weight for each.
#pragma once

#include "kernels/segment/signatures.h"

namespace jagged {

// An edge is live unless either end is slack, and only a live edge can hold bad data. The source is
// always ids; where the target is offsets, edges outside them are slack.
struct EdgeKeys {
  Keys source, target;

  static EdgeKeys read(const Call& call, size_t first, int64_t sources, int64_t targets) {
    const int64_t count = call.input(first).index().size;
    const EdgeKeys edges{Keys::read(call, first, count, sources, "source"),
                         Keys::read(call, first + 1, count, targets, "target")};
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

inline void expect_weights(const Matrix& weights, const EdgeKeys& edges, const Matrix& table) {
  expect(weights.rows == edges.count() && weights.dtype == table.dtype &&
             (weights.width > 0 ? table.width % weights.width == 0 : table.width == 0),
         "a weight for each edge and head, of the table's dtype");
}

// (table [V, D], source, target[, weights [N, heads]]) -> [S, D]: `reduce` over each target's
// edges of weight * table[source].
struct GatherReduce {
  Matrix table, weights;
  Statistic statistic;
  EdgeKeys edges;
  bool weighted;

  explicit GatherReduce(const Call& call)
      : table(call.input(0).matrix()),
        statistic(Statistic::read(call, call.text("reduce"), call.output(0).matrix())),
        edges(EdgeKeys::read(call, 1, table.rows, statistic.out.rows)),
        weighted(call.inputs.size() > 3) {
    expect(statistic.out.has_rows_like(table), "rows of one width and dtype");
    expect(statistic.is_plain() && statistic.reduce != Reduce::kProd, "sum, mean, min or max");
    if (!weighted) return;
    weights = call.input(3).matrix();
    expect_weights(weights, edges, table);
  }
};

// (a [V, D], source, target, b [S, D]) -> [N, heads]: a[source] . b[target], head by head.
struct GatherDot {
  Matrix a, b, out;
  EdgeKeys edges;

  explicit GatherDot(const Call& call)
      : a(call.input(0).matrix()),
        b(call.input(3).matrix()),
        out(call.output(0).matrix()),
        edges(EdgeKeys::read(call, 1, a.rows, b.rows)) {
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
  EdgeKeys edges;
  Factor free;
  bool largest;

  explicit ContractWinners(const Call& call)
      : table(call.input(0).matrix()),
        weights(call.input(3).matrix()),
        largest(call.flag("largest")) {
    expect(is_within(call.integer("free"), 3), "a factor to leave free");
    free = static_cast<Factor>(call.integer("free"));
    for (int i = 0, operand = 4; i < 3; ++i) {
      factors[i] = (i == free ? call.output(0) : call.input(operand++)).matrix();
    }
    edges = EdgeKeys::read(call, 1, table.rows, factors[kByTarget].rows);
    expect(!edges.target.is_offsets(), "targets given by ids");
    expect_weights(weights, edges, table);
    expect(factors[kBySource].is_like(table) && factors[kByTarget].has_rows_like(table) &&
               factors[kByEdge].is_like(weights),
           "factors like the table, the result and the weights");
  }

  const Matrix& out() const { return factors[free]; }
};

}  // namespace jagged
