// The GEMM for a moderate number of rows by a column-major matrix, as an expert has.
#pragma once

#include "kernels/matmul/gemm_cpu.h"

namespace jagged::cpu {

// Whether `multiply_swapped` is faster than packing `right`. The depth counts lanes.
template <class A>
bool suits_swapping(const Extents& size) {
  constexpr int64_t kMaxRows = 64, kMinSide = 256, kMaxPackedBytes = 512 << 10;
  return size.rows <= kMaxRows && min(size.columns, size.depth) >= kMinSide &&
         whole_vectors<A>(size.rows) * size.depth * int64_t{sizeof(A)} <= kMaxPackedBytes;
}

// out = left @ right + bias, with the bits of `Gemm`. `left` is row-major and `right` column-major,
// both in lanes of `Terms`. `bias` may be null.
template <class Terms, class A>
void multiply_swapped(const Extents& size, const Operand<A>& left, const Operand<A>& right,
                      const AnyOperand& out, const A* bias, Buffer<A>& buffer);

}  // namespace jagged::cpu
