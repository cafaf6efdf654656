// Stands in for CUDA's header of this name: 16 by 16 by 16 products of half types, summed in float.
//
// CUDA leaves open which lane holds which element, so this order is on purpose no real GPU's.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "intrinsics.h"
#include "runtime/half.h"

using __half = jagged::Float16;
using __nv_bfloat16 = jagged::BFloat16;

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

template <class Use, int kM, int kN, int kK, class T, class Layout = void>
struct fragment {
  static_assert(kM == 16 && kN == 16 && kK == 16, "only this shape is emulated");
  static_assert(std::is_same_v<Use, accumulator> ? std::is_same_v<T, float> : jagged::kIsHalf<T>);
  static constexpr int num_elements = 8;

  T x[num_elements];
};

namespace emulated {

inline constexpr int kSide = 16, kElements = kSide * kSide;

// row * 16 + column, for a lane's element `i`.
constexpr int place(int lane, int i) { return (lane * 8 + i) * 37 % kElements; }

// A load is warp-wide, but lanes need not wait for each other to do it.
template <class T>
void load(T* elements, const T* from, unsigned step, bool by_columns) {
  if (reinterpret_cast<uintptr_t>(from) % 32 != 0 || step * sizeof(T) % 16 != 0) {
    emulator::fail("a fragment needs an address aligned to 32 bytes, and a step to 16");
  }
  for (int i = 0; i < 8; ++i) {
    const int at = place(emulator::lane(), i), row = at / kSide, column = at % kSide;
    elements[i] = by_columns ? from[column * step + row] : from[row * step + column];
  }
}

template <class T>
struct Operands {
  float* d;
  const T *a, *b;
  const float* c;
};

// Everything here is a fragment in registers, so there is nothing for a sanitizer to find.
template <class T>
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) void multiply(
    void* const* slots, unsigned) {
  float a[kElements], b[kElements], sums[kElements];
  for (int lane = 0; lane < 32; ++lane) {
    const auto& own = *static_cast<const Operands<T>*>(slots[lane]);
    for (int i = 0; i < 8; ++i) {
      const int at = place(lane, i);
      a[at] = jagged::widen(own.a[i]);
      b[at] = jagged::widen(own.b[i]);
      sums[at] = own.c[i];
    }
  }
  for (int row = 0; row < kElements; row += kSide) {
    for (int k = 0; k < kSide; ++k) {
      for (int j = 0; j < kSide; ++j) sums[row + j] += a[row + k] * b[k * kSide + j];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    float* d = static_cast<const Operands<T>*>(slots[lane])->d;
    for (int i = 0; i < 8; ++i) d[i] = sums[place(lane, i)];
  }
}

using Sums = fragment<accumulator, 16, 16, 16, float>;

}  // namespace emulated

template <class Use, class T, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, T, Layout>& to, const T* from, unsigned step) {
  static_assert(!std::is_void_v<Layout>, "an accumulator is loaded with a layout");
  emulated::load(to.x, from, step, std::is_same_v<Layout, col_major>);
}

inline void load_matrix_sync(emulated::Sums& to, const float* from, unsigned step,
                             layout_t layout) {
  emulated::load(to.x, from, step, layout == mem_col_major);
}

template <class T, class LayoutA, class LayoutB>
void mma_sync(emulated::Sums& d, const fragment<matrix_a, 16, 16, 16, T, LayoutA>& a,
              const fragment<matrix_b, 16, 16, 16, T, LayoutB>& b, const emulated::Sums& c) {
  emulated::Operands<T> operands{d.x, a.x, b.x, c.x};
  emulator::meet_warp(~0u, &operands, emulated::multiply<T>);
}

}  // namespace nvcuda::wmma
