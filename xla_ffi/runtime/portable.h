// Marks for code that is compiled both for the CPU and for CUDA devices.
#pragma once

#ifdef __CUDACC__
#define JO_SHARED __host__ __device__ __forceinline__
#else
#define JO_SHARED inline __attribute__((always_inline))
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

}  // namespace jagged
