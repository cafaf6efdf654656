// Computes one edge's row in contract_rectified (see rectified.h): the gate times whichever of
// term, scales and weights are given.
//
// The inner loops see only rows of the accumulation type A, padded to whole vectors. Any other row
// is converted into a buffer first, and an absent operand reads as a row of zeros or ones.
#pragma once

#include <optional>

#include "kernels/edges/plain_gated_rows_cpu.h"
#include "kernels/edges/rectified.h"
#include "kernels/edges/wide_rows_cpu.h"
#include "runtime/routes.h"

namespace jagged::cpu {

template <class A>
class AddendRows {
 public:
  struct Row {
    const A *a, *b, *edge_row;
    JO_HOST_DEVICE Vec<A> operator()(int64_t at) const {
      return load(a + at) + load(b + at) + load(edge_row + at);
    }
  };

  // `projection` is the `widened_copy` of `given.projection`.
  AddendRows(const Addends& given, const A* projection, int64_t width)
      : a(given.a, width),
        b(given.b, width),
        projected(given.rows, given.projection.width, projection, width) {}

  JO_HOST_DEVICE Row row(int64_t source, int64_t target, int64_t edge) const {
    return {a[source], b[target], projected[edge]};
  }

  const WideRows<A> a, b;
  const ProjectedRows<A> projected;
};

// The read-only state that all tasks of one call share.
template <class A>
struct GatedCall {
  const ContractRectified& args;
  int64_t width = whole_vectors<A>(args.width);
  Scratch<A> gate_projection = widened_copy<A>(args.gate.projection),
             term_projection = widened_copy<A>(args.has_term() ? args.term.projection : Matrix{});
};

// It holds scratch rows, so each task needs a separate one.
template <class A>
class GatedRows {
 public:
  explicit GatedRows(const GatedCall<A>& call)
      : width_(call.width),
        head_width_(call.args.width / call.args.heads),
        heads_(call.args.weights.width),
        splits_vectors_(heads_ > 1 && head_width_ % kLanes<A> != 0),
        slope_(static_cast<A>(call.args.slope)),
        term_(!call.args.has_term() ? kFree
              : call.args.own_term  ? kGateRow
                                    : kOther),
        gate_(call.args.gate, call.gate_projection.data(), width_),
        other_(term_ == kOther ? call.args.term : Addends{}, call.term_projection.data(),
               term_ == kOther ? width_ : 0),
        scales_(call.args.scales, width_, 1),
        weights_(call.args.weights, max<int64_t>(heads_, 1), 1),
        weighted_(splits_vectors_ ? width_ : 0) {
    if (splits_vectors_) std::fill_n(weighted_.data(), width_, 0);
    const PlainGatedRows<A> p{gate_.a.in_place(),
                              gate_.b.in_place(),
                              gate_.projected.in_place(),
                              scales_.in_place(),
                              weights_.in_place(),
                              slope_,
                              width_,
                              heads_ > 1 ? head_width_ : width_,
                              term_ == kGateRow};
    const bool has_all = p.a.data && p.b.data && p.rows.data && p.scales.data && p.weights.data;
    if (!has_all || splits_vectors_ || term_ == kOther) return;
    note_route("gated rows in registers");
    plain_ = p;
  }

  // Writes the edge's row to `out`, or with `kAdds` adds it. The lanes past the last column hold
  // garbage.
  template <bool kAdds>
  JO_HOST_DEVICE void write(int64_t source, int64_t target, int64_t edge, A* out) const {
    const auto gate = gate_.row(source, target, edge);
    const A *scales = scales_[target], *weights = weights_[edge], one = 1;
    if (splits_vectors_) scales = weighted(scales, std::exchange(weights, &one));
    const int64_t width = width_,
                  head_columns = heads_ > 1 && !splits_vectors_ ? head_width_ : width;
    const auto run = [&, slope = slope_](const auto& times_term) JO_INLINE {
      for (int64_t at = 0; at < width; ++weights) {
        const A weight = *weights;
        for (const int64_t end = at + head_columns; at < end; at += kLanes<A>) {
          const Vec<A> preactivation = gate(at);
          const Vec<A> value = gated(preactivation, slope,
                                     times_term(load(scales + at) * weight, preactivation, at));
          store(out + at, kAdds ? load(out + at) + value : value);
        }
      }
    };
    if (term_ == kFree) return run([](Vec<A> x, Vec<A>, int64_t) JO_INLINE { return x; });
    if (term_ == kGateRow)
      return run([](Vec<A> x, Vec<A> preactivation, int64_t)
                     JO_INLINE { return x * preactivation; });
    const auto other = other_.row(source, target, edge);
    run([&](Vec<A> x, Vec<A>, int64_t at) JO_INLINE { return x * other(at); });
  }

  // The same rows without a buffer, if every operand can be read in place.
  const std::optional<PlainGatedRows<A>>& plain() const { return plain_; }

  // Prefetches for rows that are read out of order. The numbers need not be in range.
  JO_HOST_DEVICE void prefetch_source(int64_t source) const { gate_.a.prefetch(source); }
  JO_HOST_DEVICE void prefetch_target(int64_t target) const {
    gate_.b.prefetch(target), scales_.prefetch(target);
  }
  JO_HOST_DEVICE void prefetch_edge(int64_t edge) const {
    gate_.projected.rows.prefetch(edge), weights_.prefetch(edge);
  }

 private:
  __attribute__((noinline)) const A* weighted(const A* scales, const A* weights) const {
    for (int64_t head = 0, at = 0; head < heads_; ++head) {
      for (int64_t i = 0; i < head_width_; ++i, ++at) weighted_[at] = scales[at] * weights[head];
    }
    return weighted_.data();
  }

  const int64_t width_, head_width_, heads_;
  const bool splits_vectors_;
  const A slope_;
  const enum { kFree, kGateRow, kOther } term_;
  const AddendRows<A> gate_, other_;
  const WideRows<A> scales_, weights_;
  const Scratch<A> weighted_;
  std::optional<PlainGatedRows<A>> plain_;
};

}  // namespace jagged::cpu
