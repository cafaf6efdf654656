// Weights, keys and their gradients may be stored in another float dtype than that of the rows,
// `T`. They are read as if they had been cast to T.
#pragma once

#include "runtime/dtype.h"

namespace jagged {

template <class T>
inline constexpr DType kStoredAs = std::is_same_v<T, Float16>    ? DType::kFloat16
                                   : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                   : std::is_same_v<T, float>    ? DType::kFloat32
                                                                 : DType::kFloat64;

// Nothing lowers float64, so it is never the other dtype.
inline void expect_stored_for(DType rows, DType stored) {
  expect(stored == rows || stored == DType::kFloat16 || stored == DType::kBFloat16 ||
             stored == DType::kFloat32,
         "floats of one dtype, or others of at most 32 bits");
}

JO_SHARED int stored_bytes(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Calls `body(W{})` with the type that `dtype` names, which is not T.
template <class T, class Body>
JO_STEP void dispatch_other(DType dtype, const Body& body) {
  if constexpr (!std::is_same_v<T, Float16>) {
    if (dtype == DType::kFloat16) body(Float16{});
  }
  if constexpr (!std::is_same_v<T, BFloat16>) {
    if (dtype == DType::kBFloat16) body(BFloat16{});
  }
  if constexpr (!std::is_same_v<T, float>) {
    if (dtype == DType::kFloat32) body(float{});
  }
}

template <class To, class From>
JO_SHARED To cast_float(From value) {
  return narrow<To>(static_cast<Accum<To>>(widen(value)));
}

template <class T>
JO_STEP T read_stored(const void* data, DType dtype, int64_t i) {
  if (__builtin_expect(dtype == kStoredAs<T>, 1)) return static_cast<const T*>(data)[i];
  T value{};
  dispatch_other<T>(dtype,
                    [&]<class W>(W) { value = cast_float<T>(static_cast<const W*>(data)[i]); });
  return value;
}

// `value` is a float or a double.
template <class A>
JO_STEP void write_stored(void* data, DType dtype, int64_t i, A value) {
  if (dtype == kStoredAs<A>) static_cast<A*>(data)[i] = value;
  dispatch_other<A>(dtype, [&]<class W>(W) { static_cast<W*>(data)[i] = cast_float<W>(value); });
}

}  // namespace jagged
