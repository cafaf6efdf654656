// One thread's dense matrix product, blocked for the caches.
#pragma once

#include "kernels/matmul/packing_cpu.h"

namespace jagged::cpu {

// A block of the right operand, kBlockDepth by kBlockColumns, stays in L2 while strips of the left
// operand pass through L1.
inline constexpr int64_t kBlockDepth = 256;
template <class T>
inline constexpr int64_t kBlockColumns = 1024 / sizeof(Accum<T>);

// A matrix stored by rows or, if `transposed`, by columns, in an array that stops at `end`.
template <class T>
struct Operand {
  const T* data;
  int64_t step;
  bool transposed;
  const T* end;

  Operand from(int64_t row, int64_t column) const {
    return {data + (transposed ? column * step + row : row * step + column), step, transposed, end};
  }
};

template <class T>
class Gemm {
 public:
  using A = Accum<T>;

  // out = left * right + bias, for at most kBlockColumns columns. `bias` is one row, or null.
  // `Out` is T or A. An element's bits depend on its row and column alone, not on the extents.
  template <class Out>
  void multiply(const Extents& size, const Operand<T>& left, const Operand<T>& right,
                const Rows<Out>& out, const T* bias = nullptr);

 private:
  template <class Out>
  void multiply_by_halves(const Extents& size, const Operand<T>& left, const Operand<T>& right,
                          const Rows<Out>& out, const T* bias);
  Left<A> pack_left(const Operand<T>& left, int64_t rows, int64_t depth);
  Right<A> pack_right(const Operand<T>& right, const Extents& size);
  const A* widen_bias(const T* bias, int64_t columns);

  Buffer<A> left_, right_, bias_, sums_;
};

}  // namespace jagged::cpu
