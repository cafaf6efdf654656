// Arithmetic that reads the same for a scalar, as on a GPU, and for a CPU vector.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "runtime/half.h"

namespace jagged {

template <class V, bool = std::is_arithmetic_v<V>>
struct LaneOf {
  using type = V;
};

template <class V>
struct LaneOf<V, false> {
  using type = std::remove_cvref_t<decltype(V{}[0])>;
};

template <class V>
using Lane = typename LaneOf<V>::type;

template <class V, class Number>
JO_SHARED V constant(Number value) {
  return static_cast<Lane<V>>(value) - V{};
}

// Infinity, or for integers the end of their range.
template <class V>
JO_SHARED V highest() {
  if constexpr (std::is_floating_point_v<Lane<V>>) {
    return constant<V>(HUGE_VAL);
  } else {
    return constant<V>(sizeof(Lane<V>) == 4 ? int64_t{INT32_MAX} : INT64_MAX);
  }
}

template <class V>
JO_SHARED V lowest() {
  return std::is_floating_point_v<Lane<V>> ? -highest<V>() : -highest<V>() - 1;
}

// Signed overflow wraps. Vectors of integers do so through -fwrapv, which nvcc lacks.
template <class V>
JO_SHARED V wrapping_add(V a, V b) {
  if constexpr (std::is_integral_v<V>) {
    return static_cast<V>(static_cast<std::make_unsigned_t<V>>(a) + b);
  } else {
    return a + b;
  }
}

template <class V>
JO_SHARED V wrapping_multiply(V a, V b) {
  if constexpr (std::is_integral_v<V>) {
    return static_cast<V>(static_cast<std::make_unsigned_t<V>>(a) * b);
  } else {
    return a * b;
  }
}

}  // namespace jagged
