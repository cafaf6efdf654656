// The reducers, for the CPU and CUDA alike. V is a scalar or a CPU vector, and a
// default-constructed reducer has seen nothing. `push` takes the next row, and `merge` a reducer of
// later rows.
#pragma once

#include "runtime/math.h"

namespace jagged {

enum class Reduce { kSum, kMean, kProd, kMin, kMax };

// What `finish` knows besides its own state.
struct Totals {
  Reduce reduce;
  int64_t count;
};

template <class V>
struct Sum {
  V value = V{};

  JO_SHARED void push(V x) { value = wrapping_add(value, x); }
  JO_SHARED void merge(const Sum& later) { push(later.value); }
  JO_SHARED V finish(const Totals& totals) const {
    if constexpr (std::is_floating_point_v<Lane<V>>) {
      if (totals.reduce == Reduce::kMean) return value / constant<V>(totals.count);
    }
    return value;
  }
};

template <class V>
struct Prod {
  V value = constant<V>(1);

  JO_SHARED void push(V x) { value = wrapping_multiply(value, x); }
  JO_SHARED void merge(const Prod& later) { push(later.value); }
  JO_SHARED V finish(const Totals&) const { return value; }
};

// NaN beats every number, in both directions.
template <class V, bool kLargest>
struct Extreme {
  V value = kLargest ? lowest<V>() : highest<V>();

  JO_SHARED void push(V x) {
    const V best = kLargest ? (x > value ? x : value) : (x < value ? x : value);
    value = x != x ? x : best;
  }
  JO_SHARED void merge(const Extreme& later) { push(later.value); }
  JO_SHARED V finish(const Totals&) const { return value; }
};

template <class V>
using Min = Extreme<V, false>;
template <class V>
using Max = Extreme<V, true>;

// `if_winner` where `x` is the extreme `best` of some rows that include it, and 0 elsewhere.
template <class V>
JO_SHARED V where_winner(V x, V best, V if_winner) {
  return ((x == best) | (x != x)) ? if_winner : V{};
}

// The largest value and how many rows reach it. Negate the rows for the smallest.
template <class V>
struct Ties {
  Max<V> best;
  V count = V{};

  JO_SHARED void merge(const Ties& later) {
    const V before = best.value;
    best.merge(later.best);
    count = where_winner(before, best.value, count) +
            where_winner(later.best.value, best.value, later.count);
  }
  JO_SHARED void push(V x) { merge({{x}, constant<V>(1)}); }
};

// The map y -> factor * y + term, and by `merge` a chain of them.
template <class V>
struct Affine {
  V factor = constant<V>(1);
  V term = V{};

  JO_SHARED V operator()(V y) const { return factor * y + term; }
  JO_SHARED void merge(const Affine& later) { *this = {later.factor * factor, later(term)}; }
};

// Names a reducer template, so that it can be passed to a generic lambda.
template <template <class> class R>
struct Reducer {
  template <class V>
  using Of = R<V>;
};

}  // namespace jagged
