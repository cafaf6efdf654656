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

// The same, with a dtype that is known only at run time.
struct Stored {
  char* data = nullptr;
  int64_t step = 0;
  DType dtype = DType::kFloat32;
  bool transposed = false;
  const char* end = nullptr;

  Stored from(int64_t row, int64_t column) const {
    const int64_t offset = transposed ? column * step + row : row * step + column;
    return {data + offset * stored_bytes(dtype), step, dtype, transposed, end};
  }

  template <class W>
  Operand<W> as() const {
    return {reinterpret_cast<const W*>(data), step, transposed, reinterpret_cast<const W*>(end)};
  }

  template <class W>
  static Stored of(W* data, int64_t step, bool transposed = false, int64_t span = 0) {
    return {reinterpret_cast<char*>(data), step, kStoredAs<W>, transposed,
            reinterpret_cast<char*>(data + span)};
  }
};

template <class T>
class Gemm {
 public:
  using A = Accum<T>;

  // out = left * right + bias, for at most kBlockColumns columns. `bias` is one row, or empty.
  // An element's bits depend on its row and column alone, not on the extents or the layout.
  void multiply(const Extents& size, const Operand<T>& left, const Stored& right, const Stored& out,
                const Stored& bias = {});

 private:
  void multiply_by_halves(const Extents& size, const Operand<T>& left, const Stored& right,
                          const Stored& out, const Stored& bias);
  Left<A> pack_left(const Operand<T>& left, int64_t rows, int64_t depth);
  Stored cast_right(const Stored& right, int64_t depth, int64_t columns);
  const A* widen_bias(const Stored& bias, int64_t columns);

  Buffer<A> left_, right_, bias_, sums_;
  Buffer<T> cast_;
};

}  // namespace jagged::cpu
