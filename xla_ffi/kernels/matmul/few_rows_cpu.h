// A GEMV-like product for so few rows that packing the right operand would take most of the time.
#pragma once

#include "kernels/matmul/gemm_cpu.h"

namespace jagged::cpu {

inline constexpr int64_t kFewRows = 4, kFewRowsByColumns = 8;

// The most rows that `multiply_few_rows` takes. Packing a column-major operand costs more.
inline int64_t few_rows(const AnyOperand& right) {
  return right.transposed ? kFewRowsByColumns : kFewRows;
}

// out = left @ right + start, with the same bits that `multiply_tiles` gives block by block.
// `right` is read once, in place. `start` may be `out`, or empty. `left` must be packed for
// `Terms`.
template <class Terms, class W>
void multiply_few_rows(const Extents& size, Rows<const Accum<W>> left, const Operand<W>& right,
                       Rows<Accum<W>> out, Rows<const Accum<W>> start);

}  // namespace jagged::cpu
