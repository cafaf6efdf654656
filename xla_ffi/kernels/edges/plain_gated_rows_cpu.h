// The usual case of `GatedRows`: no operand has to be converted or projected, and heads are whole
// vectors. An edge's row then never leaves the registers, and has the same bits.
#pragma once

#include "kernels/edges/edges_cpu.h"
#include "kernels/edges/rectified.h"
#include "kernels/matmul/tiles_cpu.h"

namespace jagged::cpu {

template <class A>
struct PlainGatedRows {
  Rows<const A> a, b, rows, scales, weights;
  A slope;
  int64_t width, head_width;
  bool has_term;  // The term is the pre-activation.

  // One vector of an edge's row, from the column `at` on.
  JO_HOST_DEVICE Vec<A> operator()(int64_t source, int64_t target, int64_t edge, int64_t at,
                                   A weight) const {
    const Vec<A> gate = load(a[source] + at) + load(b[target] + at) + load(rows[edge] + at);
    const Vec<A> factor = load(scales[target] + at) * weight;
    return gated(gate, slope, has_term ? factor * gate : factor);
  }

  // Writes the sum of the rows at positions begin:end of `edges`, which all belong to `segment`.
  JO_HOST_DEVICE void sum(const Edges& edges, bool is_reversed, int64_t segment, int64_t begin,
                          int64_t end, A* out) const {
    int64_t at = 0;
    const auto take = [&]<int kVectors>() JO_INLINE {
      const auto strip = is_reversed ? &sum_strip<kVectors, true, false>
                         : has_term  ? &sum_strip<kVectors, false, true>
                                     : &sum_strip<kVectors, false, false>;
      for (; at + kVectors * kLanes<A> <= width; at += kVectors * kLanes<A>) {
        strip(*this, edges, segment, begin, end, at, out);
      }
    };
    take.template operator()<4>();
    take.template operator()<1>();
  }

 private:
  // A sum by source never has a term, as its free factor is one of the addends.
  template <int kVectors, bool kIsReversed, bool kHasTerm>
  static void sum_strip(const PlainGatedRows& given, const Edges& edges, int64_t segment,
                        int64_t begin, int64_t end, int64_t column, A* out) {
    PlainGatedRows row = given;
    row.has_term = kHasTerm;
    const Index others = edges.sources, order = edges.ordering.order;
    const auto prefetch = [column](Rows<const A> from, int64_t number) JO_INLINE {
      if (from.step)
        prefetch_element(from.data, number * from.step + column, kVectors * kVectorBytes);
    };
    Vec<A> sums[kVectors] = {};
    int64_t heads[kVectors] = {column < row.head_width ? 0 : column / row.head_width};
#pragma GCC unroll 4
    for (int i = 1; i < kVectors; ++i) {
      heads[i] = heads[i - 1] + (column + i * kLanes<A> >= (heads[i - 1] + 1) * row.head_width);
    }
    for (int64_t position = begin; position < end; ++position) {
      const int64_t ahead = min(position + kEdgesAhead, others.size - 1);
      const int64_t coming = order.data ? order[ahead] : ahead;
      prefetch(kIsReversed ? row.b : row.a, others[ahead]), prefetch(row.rows, coming);
      if (kIsReversed) prefetch(row.scales, others[ahead]);
      prefetch_element(row.weights.data, coming * row.weights.step, 1);
      const int64_t other = others[position], edge = order.data ? order[position] : position;
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        sums[i] += row(kIsReversed ? segment : other, kIsReversed ? other : segment, edge,
                       column + i * kLanes<A>, row.weights[edge][heads[i]]);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) store(out + column + i * kLanes<A>, sums[i]);
  }
};

}  // namespace jagged::cpu
