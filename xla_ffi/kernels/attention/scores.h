// From a dot product to a weight, for every back end: the cap, the biases, the activation and
// dropout. Each takes a scalar or a CPU vector.
#pragma once

#include "kernels/shared/hash.h"
#include "runtime/math.h"
#include "runtime/views.h"

namespace jagged {

// Where a running maximum starts. It is finite, so that scores of -inf get the weight 0.
template <class V>
JO_SHARED V lowest_peak() {
  return constant<V>(sizeof(Lane<V>) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023);
}

template <class V>
JO_SHARED V sigmoid(V score) {
  return 1 / (1 + exponential(-score));
}

// A key's weight in a query's result, and the gradient of their score.
template <class V>
struct Weighed {
  V weight, d_score;
};

template <class V>
JO_SHARED Weighed<V> weigh_by_silu(V score, V d_weight) {
  const V gate = sigmoid(score), weight = score * gate;
  return {weight, d_weight * (gate + weight * (1 - gate))};
}

// `mean` is the dot product of out and d_out, less the cotangent of the log-sum-exp.
template <class V>
JO_SHARED Weighed<V> weigh_by_softmax(V score, V d_weight, V peak, V inverse_total, V mean) {
  const V weight = exponential(score - peak) * inverse_total;
  return {weight, weight * (d_weight - mean)};
}

// Puts together the results that one query has from several parts of its keys. Each comes with its
// norms: a peak, and the inverse of a total or else 0. W is what they are added up in.
template <class A, class W>
class MergedParts {
 public:
  template <class NormsOf>
  JO_STEP MergedParts(bool silu, int64_t parts, const NormsOf& norms_of) : silu_(silu) {
    for (int64_t part = 0; part < parts; ++part) {
      if (norms_of(part)[1] != 0) peak_ = greater(peak_, norms_of(part)[0]);
    }
    W total = 0;
    for (int64_t part = 0; part < parts; ++part) total += total_of(norms_of(part));
    inverse_ = total == 0 ? 0 : 1 / total;
  }

  JO_STEP W share_of(const A* norms) const { return silu_ ? 1 : total_of(norms) * inverse_; }

  JO_STEP void write(A* norms) const {
    norms[0] = inverse_ == 0 ? 0 : peak_;
    norms[1] = static_cast<A>(inverse_);
  }

 private:
  JO_STEP W total_of(const A* norms) const {
    return norms[1] == 0 ? 0 : exponential(W{norms[0]} - peak_) / norms[1];
  }

  bool silu_;
  A peak_ = lowest_peak<A>();
  W inverse_;
};

template <class V>
struct Capped {
  V score, slope;
};

template <class V>
JO_SHARED Capped<V> capped(V score, Lane<V> cap) {
  const V twice = (score < 0 ? score : -score) * (2 / cap), power = exponential(twice);
  // A large cap would magnify the digits that `power - 1` loses.
  const V less_one = twice > constant<V>(-0.35)
                         ? twice * exponential_series<1, sizeof cap == 4 ? 7 : 13>(twice, 1)
                         : power - 1;
  const V inverse = 1 / (power + 1), size = less_one * inverse * -cap;
  return {score < 0 ? -size : size, 4 * power * inverse * inverse};
}

// How many of the sorted numbers `at(0)`, ... `at(count - 1)` are at most `limit`.
template <class I, class At>
JO_STEP I count_at_most(I limit, int64_t count, const At& at) {
  I found{};
  for (; count > 0; count /= 2) {
    const auto half = static_cast<Lane<I>>((count + 1) / 2);
    found = at(found + (half - 1)) <= limit ? found + half : found;
  }
  return found;
}

// A row for each head, or one for all, in the dtype of the sums. Without rows it is absent.
struct BiasTable : Matrix {
  JO_SHARED explicit operator bool() const { return rows > 0; }
  JO_SHARED int64_t entry(int64_t head, int64_t column) const {
    return (rows > 1 ? head * stride : 0) + column;
  }
};

struct PositionBias : BiasTable {
  JO_SHARED int64_t reach() const { return width / 2; }

  // `distance` is the key's position less the query's.
  template <class I>
  JO_SHARED I column(I distance) const {
    const I most = constant<I>(reach());
    return (distance < -most ? -most : distance > most ? most : distance) + most;
  }
};

struct TimeBias : BiasTable {
  Index boundaries, of_queries, of_keys;

  // No boundary lies past the largest int64, so that stands for larger gaps.
  static JO_SHARED int64_t gap(int64_t a, int64_t b) {
    const uint64_t exact = static_cast<uint64_t>(greater(a, b)) - lesser(a, b);
    return static_cast<int64_t>(lesser<uint64_t>(exact, INT64_MAX));
  }

  JO_STEP int64_t column(int64_t gap) const {
    return count_at_most(gap, boundaries.size, [&](int64_t i) { return boundaries[i]; });
  }
};

// A weight is dropped by the bits of its query and its key. Rows are those of the whole arrays.
struct Dropout {
  Index seed;  // One number, or its low and its high 32 bits.
  uint32_t threshold = 0;
  double factor = 1;

  JO_SHARED explicit operator bool() const { return seed.size > 0; }

  JO_SHARED uint32_t of_query(int64_t head, int64_t row) const {
    const uint32_t own = mixed(mixed(mixed(low() + 0x9e3779b9u) + high()) + uint32_t(head));
    return mixed(own + uint32_t(row));
  }
  JO_SHARED uint32_t of_key(int64_t row) const {
    return mixed(mixed(mixed(high() + 0x7f4a7c15u) + low()) ^ uint32_t(row));
  }
  template <class U>
  JO_SHARED auto keeps(U of_query, uint32_t of_key) const {
    return mixed(of_query ^ of_key) >= threshold;
  }

 private:
  JO_SHARED uint32_t low() const { return uint32_t(seed[0]); }
  JO_SHARED uint32_t high() const { return uint32_t(seed.size > 1 ? seed[1] : seed[0] >> 32); }
};

// What the changes need to know of one head of one row.
struct QueryFacts {
  int64_t head, position, time;
  uint32_t bits;
};

struct ScoreChanges {
  double softcap = 0;
  PositionBias position;
  TimeBias time;
  Dropout dropout;

  JO_SHARED bool has_bias() const { return position || time; }
  JO_SHARED bool has_any() const { return softcap != 0 || has_bias() || dropout; }

  JO_SHARED QueryFacts of_query(int64_t head, int64_t row, int64_t own_position) const {
    return {head, own_position, time ? time.of_queries[row] : 0,
            dropout ? dropout.of_query(head, row) : 0};
  }

  JO_SHARED int64_t position_column(const QueryFacts& query, int64_t key_position) const {
    return position.column(key_position - query.position);
  }
  JO_STEP int64_t time_column(const QueryFacts& query, int64_t key_row) const {
    return time.column(time.gap(query.time, time.of_keys[key_row]));
  }

  template <class A>
  JO_STEP A bias(const QueryFacts& query, int64_t key_row, int64_t key_position) const {
    return (position
                ? position.as<A>()[position.entry(query.head, position_column(query, key_position))]
                : 0) +
           (time ? time.as<A>()[time.entry(query.head, time_column(query, key_row))] : 0);
  }

  JO_SHARED bool keeps(const QueryFacts& query, int64_t key_row) const {
    return !dropout || dropout.keeps(query.bits, dropout.of_key(key_row));
  }
};

}  // namespace jagged
