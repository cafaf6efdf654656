// The accumulators behind every reduction, for the CPU and CUDA alike. V is a scalar or a CPU
// vector.
//
// A default-constructed reducer is the identity. `push` adds the next row, `merge` adds a reducer
// of later rows, and `finish` gives the result.
#pragma once

#include "kernels/shared/products.h"

namespace jagged {

enum class Reduce { kSum, kMean, kProd, kMin, kMax, kVar, kStd, kLogSumExp };

// What `finish` needs besides the state: the reduction, the number of rows, and the variance's
// correction to the degrees of freedom.
struct Totals {
  Reduce reduce;
  int64_t count;
  double correction = 0;
};

template <class V>
struct Sum {
  V value = V{};

  JO_HOST_DEVICE void push(V x) { value = wrapping_add(value, x); }
  JO_HOST_DEVICE void merge(const Sum& later) { push(later.value); }
  JO_HOST_DEVICE V finish(const Totals& totals) const {
    if constexpr (std::is_floating_point_v<Lane<V>>) {
      if (totals.reduce == Reduce::kMean) return value / constant<V>(totals.count);
    }
    return value;
  }
};

// For integers, and for floats that are known to stay in range.
template <class V>
struct PlainProd {
  V value = constant<V>(1);

  JO_HOST_DEVICE void push(V x) { value = wrapping_multiply(value, x); }
  JO_HOST_DEVICE void merge(const PlainProd& later) { push(later.value); }
  JO_HOST_DEVICE V finish(const Totals&) const { return value; }
};

template <class V>
struct Prod : PlainProd<V> {};

template <class V>
  requires std::is_floating_point_v<Lane<V>>
struct Prod<V> : InDoubles<V, Scaled> {
  JO_HOST_DEVICE V finish(const Totals&) const {
    return Doubles<V>::joined(this->parts[0].rounded(),
                              this->parts[Doubles<V>::kParts - 1].rounded());
  }
};

// The maximum or minimum. NaN propagates in both.
template <class V, bool kLargest>
struct Extreme {
  V value = kLargest ? lowest<V>() : highest<V>();

  JO_HOST_DEVICE void push(V x) {
    V best = kLargest ? (x > value ? x : value) : (x < value ? x : value);
#if defined(__x86_64__) && defined(JO_VECTOR_BYTES)
    // The select above is one max or min instruction. The empty asm stops GCC from fusing it with
    // the next select into a slower chain.
    if constexpr (std::is_floating_point_v<Lane<V>>) asm("" : "+v"(best));
#endif
    value = x != x ? x : best;
  }
  JO_HOST_DEVICE void merge(const Extreme& later) { push(later.value); }
  JO_HOST_DEVICE V finish(const Totals&) const { return value; }
};

template <class V>
using Min = Extreme<V, false>;
template <class V>
using Max = Extreme<V, true>;

// Gives `if_winner` where `x` attains `best`, and 0 elsewhere. `best` must be the extreme of some
// rows that include `x`, so a NaN always attains it.
template <class V>
JO_HOST_DEVICE V where_winner(V x, V best, V if_winner) {
  return ((x == best) | (x != x)) ? if_winner : V{};
}

// The largest value and how many rows reach it. Negate the rows for the smallest.
template <class V>
struct Ties {
  Max<V> best;
  V count = V{};

  JO_HOST_DEVICE void merge(const Ties& later) {
    const V before = best.value;
    best.merge(later.best);
    count = where_winner(before, best.value, count) +
            where_winner(later.best.value, best.value, later.count);
  }
  JO_HOST_DEVICE void push(V x) { merge({{x}, constant<V>(1)}); }

  // How many share the gradient. With `ties_with_zero`, a best value of 0 has one more.
  JO_HOST_DEVICE V sharers(bool ties_with_zero) const {
    return ties_with_zero ? count + where_winner(V{}, best.value, constant<V>(1)) : count;
  }
};

// Argmax: the first row that holds the largest value, counted from the first row pushed.
template <class V>
struct FirstLargest {
  using Place = std::conditional_t<std::is_arithmetic_v<V>, int64_t, decltype(V{} < V{})>;
  V best = lowest<V>();
  Place place{};
  int64_t count = 0;

  JO_HOST_DEVICE void merge(const FirstLargest& later) {
    const auto wins = (later.best > best) | ((later.best != later.best) & (best == best));
    place = wins ? later.place + static_cast<Lane<Place>>(count) : place;
    best = wins ? later.best : best;
    count += later.count;
  }
  JO_HOST_DEVICE void push(V x) { merge({x, Place{}, 1}); }
};

// Turns the order of values around, so that the smallest becomes the largest.
template <class V>
JO_HOST_DEVICE V reversed(V x) {
  if constexpr (std::is_floating_point_v<Lane<V>>) {
    return -x;
  } else {
    return ~x;
  }
}

// Welford's algorithm for the mean and the sum of squared deviations, with Chan's formula for
// merging. Rows are shifted by the first one, `origin`, so that a large common offset cancels
// exactly.
template <class V>
struct Moments {
  V origin = V{}, mean = V{}, squares = V{};
  Lane<V> count = 0;

  JO_HOST_DEVICE void push(V x) {
    if (count == 0) origin = x;
    count += 1;
    const V step = centered(x);
    mean += step * (1 / count);
    squares += step * centered(x);
  }
  JO_HOST_DEVICE void merge(const Moments& later) {
    if (count == 0 || later.count == 0) {
      if (count == 0) *this = later;
      return;
    }
    const Lane<V> share = later.count / (count + later.count);
    const V step = (later.origin - origin) + (later.mean - mean);
    mean += step * share;
    squares += later.squares + step * step * (count * share);
    count += later.count;
  }
  JO_HOST_DEVICE V centered(V x) const { return (x - origin) - mean; }
  JO_HOST_DEVICE V finish(const Totals& totals) const {
    const double freedom = static_cast<double>(totals.count) - totals.correction;
    if (freedom <= 0) return V{};
    const V variance = squares / constant<V>(freedom);
    return totals.reduce == Reduce::kStd ? square_root(variance) : variance;
  }
};

// Online log-sum-exp: the running maximum, and the sum of e^(x - maximum).
template <class V>
struct LogSumExp {
  Max<V> maximum;
  V sum = V{};

  JO_HOST_DEVICE void merge(const LogSumExp& later) {
    const V mine = maximum.value, theirs = later.maximum.value;
    // Subtracting equal infinities would give NaN, so equal maxima get a difference of 0.
    const V ratio = exponential(mine == theirs  ? V{}
                                : theirs > mine ? mine - theirs
                                                : theirs - mine);
    sum = (theirs > mine ? sum : later.sum) * ratio + (theirs > mine ? later.sum : sum);
    maximum.merge(later.maximum);
  }
  JO_HOST_DEVICE void push(V x) { merge({{x}, constant<V>(1)}); }
  JO_HOST_DEVICE V finish(const Totals&) const { return maximum.value + logarithm(sum); }
};

// The affine map y -> factor * y + term. `merge` composes two of them.
template <class V>
struct Affine {
  V factor = constant<V>(1);
  V term = V{};

  JO_HOST_DEVICE V operator()(V y) const { return factor * y + term; }
  JO_HOST_DEVICE void merge(const Affine& later) { *this = {later.factor * factor, later(term)}; }
};

// Names a reducer template, so that it can be passed to a generic lambda.
template <template <class> class R>
struct Reducer {
  template <class V>
  using Of = R<V>;
};

}  // namespace jagged
