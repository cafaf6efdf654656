// Marks for code that is compiled both for the CPU and for CUDA devices.
#pragma once

#include <cstdint>

// JO_STEP is for code that a CUDA build runs on the device alone.
#ifdef __CUDACC__
#define JO_SHARED __host__ __device__ __forceinline__
#define JO_STEP __device__ __forceinline__
#define JO_UNROLL _Pragma("unroll")
#define JO_NO_UNROLL _Pragma("unroll 1")
#else
#define JO_SHARED inline __attribute__((always_inline))
#define JO_STEP JO_SHARED
#define JO_UNROLL
#define JO_NO_UNROLL
#endif

// For lambdas in a CPU kernel's inner loop, which -O2 would leave as calls.
#define JO_INLINE __attribute__((always_inline))

namespace jagged {

template <class T>
JO_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JO_SHARED constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T, class U>
JO_SHARED constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

// The widest access that divides `bytes`.
JO_SHARED constexpr int word_bytes(int64_t bytes) {
  return static_cast<int>((bytes | 16) & -(bytes | 16));
}

}  // namespace jagged
