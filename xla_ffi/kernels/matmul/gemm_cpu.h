// A single-threaded dense matrix product (GEMM), blocked for the caches in the manner of GotoBLAS.
#pragma once

#include "kernels/matmul/pairs_cpu.h"
#include "runtime/fault.h"

namespace jagged::cpu {

// A block of the right operand, kBlockDepth by kBlockColumns, stays in L2 while strips of the left
// operand pass through L1.
inline constexpr int64_t kBlockDepth = 256;
template <class T>
inline constexpr int64_t kBlockColumns = 1024 / sizeof(Accum<T>);

// A row-major or, if `transposed`, column-major matrix, within an array that stops at `end`.
template <class T>
struct Operand {
  const T* data;
  int64_t step;
  bool transposed;
  const T* end;

  Operand from(int64_t row, int64_t column) const {
    return {data + (transposed ? column * step + row : row * step + column), step, transposed, end};
  }

  // Views pairs of bfloat16 as floats. It requires `is_paired`; see pairs_cpu.h.
  Operand<float> as_pairs() const {
    const auto* first = reinterpret_cast<const float*>(data);
    return {first, step / 2, transposed, first + (end - data) / 2};
  }
};

// An `Operand` whose dtype is known only at run time.
struct AnyOperand {
  char* data = nullptr;
  int64_t step = 0;
  DType dtype = DType::kFloat32;
  bool transposed = false;
  const char* end = nullptr;

  AnyOperand from(int64_t row, int64_t column) const {
    const int64_t offset = transposed ? column * step + row : row * step + column;
    return {data + offset * stored_bytes(dtype), step, dtype, transposed, end};
  }

  template <class W>
  Operand<W> as() const {
    return {reinterpret_cast<const W*>(data), step, transposed, reinterpret_cast<const W*>(end)};
  }

  template <class W>
  static AnyOperand of(W* data, int64_t step, bool transposed = false, int64_t span = 0) {
    return {reinterpret_cast<char*>(data), step, kStoredAs<W>, transposed,
            reinterpret_cast<char*>(data + span)};
  }
};

// Rows that lie more bytes apart than this fall in too few cache sets to be read down a column
// without packing.
inline constexpr int64_t kWidestInPlace = 512;

template <class A>
JO_HOST_DEVICE bool is_read_in_place(const AnyOperand& stored, int64_t depth, int64_t columns) {
  if (stored.dtype != kStoredAs<A> || stored.transposed) return false;
  const Operand<A> right = stored.as<A>();
  return right.step * int64_t{sizeof(A)} <= kWidestInPlace &&
         right.end - right.from(depth - 1, 0).data >= whole_vectors<A>(columns);
}

template <class T>
class Gemm {
 public:
  using A = Accum<T>;

  // out = left @ right + bias, where `bias` is one row, or empty. An element's bits depend only on
  // the values in its row and column, not on the matrices' sizes or layouts.
  JO_HOST_DEVICE void multiply(const Extents& size, const Operand<T>& left, const AnyOperand& right,
                               const AnyOperand& out, const AnyOperand& bias = {}) {
    if constexpr (!kIsHalf<T>) {
      // Small matrices need no packing, and even deciding how to pack would slow them noticeably.
      if (is_within(size.depth - 1, kBlockDepth) &&
          is_read_in_place<T>(right, size.depth, size.columns) &&
          (!left.transposed || left.step * int64_t{sizeof(T)} <= kWidestInPlace) &&
          out.dtype == kStoredAs<T> && (!bias.data || bias.dtype == kStoredAs<T>)) {
        const Left<T> strips = left.transposed ? Left<T>{left.data, 1, left.step}
                                               : Left<T>::cold(left.data, left.step);
        return multiply_tiles<T>(size, strips, {right.as<T>().data, right.step},
                                 {reinterpret_cast<T*>(out.data), out.step},
                                 {bias.as<T>().data, 0});
      }
    }
    multiply_wide(size, left, right, out, bias);
  }

 private:
  void multiply_wide(const Extents& size, const Operand<T>& left, const AnyOperand& right,
                     const AnyOperand& out, const AnyOperand& bias);
  // Runs `multiply_swapped`, or returns false if that does not suit the operands.
  bool swaps(const Extents& size, const Operand<T>& left, const AnyOperand& right,
             const AnyOperand& out, const AnyOperand& bias);
  // Takes at most kBlockColumns columns. `more` columns follow them in `right`, and are prefetched.
  template <class Terms>
  void multiply_by_blocks(const Extents& size, const Operand<T>& left, const AnyOperand& right,
                          const AnyOperand& out, const AnyOperand& bias, int64_t more);
  void multiply_split_depth(const Extents& size, const Operand<T>& left, const AnyOperand& right,
                            const AnyOperand& out, const AnyOperand& bias);
  template <class Terms>
  Left<A> pack_left(const Operand<T>& left, int64_t rows, int64_t depth);
  AnyOperand cast_right(const AnyOperand& right, int64_t depth, int64_t columns);
  const A* widen_bias(const AnyOperand& bias, int64_t columns);

  Buffer<A> left_, right_, bias_, sums_;
  Buffer<T> cast_;
};

}  // namespace jagged::cpu
