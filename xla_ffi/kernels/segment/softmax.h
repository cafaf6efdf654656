// Softmax within segments, and its gradient: signatures and arithmetic, for every back end.
#pragma once

#include "declared/segment_softmax_gradient_v1.h"
#include "declared/segment_softmax_v1.h"
#include "kernels/shared/reducers.h"
#include "runtime/grouping.h"

namespace jagged {

// (data [N, D], grouping) -> [N, D]: softmax, or with `log` its logarithm.
struct SegmentSoftmax {
  Matrix data, out;
  Grouping grouping;
  bool log;

  explicit SegmentSoftmax(const auto& call)
      : data(call.data.matrix()),
        out(call.out.matrix()),
        grouping(call.grouping.of(data.rows, call.segments)),
        log(call.log) {
    expect(out.is_like(data), "a result like the data");
  }
};

// (result of the above [N, D], grouping, its cotangent [N, D]) -> the gradient of its data.
struct SegmentSoftmaxGradient : SegmentSoftmax {
  Matrix cotangent;

  explicit SegmentSoftmaxGradient(const declared::segment_softmax_gradient_v1& call)
      : SegmentSoftmax(call), cotangent(call.cotangent.matrix()) {
    expect(cotangent.is_like(data), "a cotangent like the result");
  }
};

// The two reducers below see a segment, `prepare` once, and then `apply` to each of its rows.

template <class V, bool kLog>
struct Normalizer : LogSumExp<V> {
  JO_SHARED void prepare() {
    V& top = this->top.value;
    // A segment that is all -inf is shifted by 0, and one that holds +inf is NaN throughout.
    top = top == lowest<V>() ? V{} : top == highest<V>() ? top - top : top;
    this->sum = kLog ? logarithm(this->sum) : 1 / this->sum;
  }
  JO_SHARED V apply(V x) const {
    const V shifted = x - this->top.value;
    return kLog ? shifted - this->sum : exponential(shifted) * this->sum;
  }
};

template <class V>
struct ResultAndCotangent {
  V result, cotangent;
};

template <class V, bool kLog>
struct SoftmaxPullBack;

template <class V>
struct SoftmaxPullBack<V, false> {
  V total = V{};

  // A row that got no share has no effect, even if a logarithm made its cotangent infinite.
  JO_SHARED void push(ResultAndCotangent<V> row) {
    total += row.result == 0 ? V{} : row.result * row.cotangent;
  }
  JO_SHARED void merge(const SoftmaxPullBack& later) { total += later.total; }
  JO_SHARED void prepare() {}
  JO_SHARED V apply(ResultAndCotangent<V> row) const {
    return row.result == 0 ? V{} : row.result * (row.cotangent - total);
  }
};

template <class V>
struct SoftmaxPullBack<V, true> {
  V total = V{};
  Max<V> top;

  JO_SHARED void push(ResultAndCotangent<V> row) { merge({row.cotangent, {row.result}}); }
  JO_SHARED void merge(const SoftmaxPullBack& later) {
    total += later.total;
    top.merge(later.top);
  }
  JO_SHARED void prepare() {}
  JO_SHARED V apply(ResultAndCotangent<V> row) const {
    return top.value == lowest<V>() ? V{} : row.cotangent - exponential(row.result) * total;
  }
};

}  // namespace jagged
