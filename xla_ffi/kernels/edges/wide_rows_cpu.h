// Reads rows of any float dtype as rows of the accumulation type A, so that inner loops are
// compiled for float and double only.
#pragma once

#include "kernels/edges/edges_cpu.h"
#include "kernels/matmul/packing_cpu.h"

namespace jagged::cpu {

template <class A>
class WideRows {
 public:
  // Rows are padded with `absent` to at least `width` numbers.
  WideRows(const Matrix& matrix, int64_t width, A absent = 0)
      : matrix_(matrix), stride_(matrix.stride_bytes()), buffer_(width + 1) {
    std::fill_n(buffer_.data(), width, absent);
    converts_ = matrix.width > 0 && (bytes_of(matrix.dtype) != sizeof(A) || matrix.width < width);
    if (matrix.width == 0) matrix_.data = buffer_.data(), stride_ = 0;
    prefetched_ = min(min(matrix.row_bytes(), stride_), 8 * kCacheLine);
  }

  // The pointer stays valid only until the next call.
  JO_HOST_DEVICE const A* operator[](int64_t number) const {
    const char* row = matrix_.as<char>() + number * stride_;
    return converts_ ? converted(row) : reinterpret_cast<const A*>(row);
  }

  // The same rows, for a loop that keeps all that it needs in registers. If they have to be
  // converted, it has no data.
  Rows<const A> in_place() const {
    return {converts_ ? nullptr : matrix_.as<A>(), stride_ / int64_t{sizeof(A)}};
  }

  JO_HOST_DEVICE void prefetch(int64_t number) const {
    prefetch_element(matrix_.as<char>(), number * stride_, prefetched_);
  }

 private:
  __attribute__((noinline)) const A* converted(const char* row) const {
    dispatch_float(matrix_.dtype, [&, to = buffer_.data(), width = matrix_.width]<class T>(T) {
      const T* from = reinterpret_cast<const T*>(row);
      int64_t i = 0;
      if constexpr (std::is_same_v<Accum<T>, A>) {
        for (; i + kLanes<A> <= width; i += kLanes<A>) store(to + i, load(from + i));
      }
      for (; i < width; ++i) to[i] = static_cast<A>(widen(from[i]));
    });
    return buffer_.data();
  }

  Matrix matrix_;
  int64_t stride_, prefetched_;
  bool converts_;
  Scratch<A> buffer_;
};

// Copies a matrix to type A, with its rows padded to whole vectors.
template <class A>
Scratch<A> widened_copy(const Matrix& matrix) {
  const int64_t width = whole_vectors<A>(matrix.width);
  Scratch<A> copy(matrix.rows * width);
  const WideRows<A> rows(matrix, width);
  for (int64_t k = 0; k < matrix.rows; ++k) std::copy_n(rows[k], width, &copy[k * width]);
  return copy;
}

// Reads rows[e], or rows[e] @ projection. Either has at least `width` numbers.
template <class A>
class ProjectedRows {
 public:
  // `projection` is a `widened_copy`. If `given` has no columns, every row is zeros.
  ProjectedRows(const Matrix& given, bool projects, const A* projection, int64_t width)
      : rows(given, projects && given.width ? given.width : width),
        depth_(projects ? given.width : 0),
        width_(whole_vectors<A>(width)),
        projection_(projection),
        projected_(depth_ ? width_ : 0) {}

  // The pointer stays valid only until the next call.
  JO_HOST_DEVICE const A* operator[](int64_t edge) const {
    return depth_ ? projected(rows[edge]) : rows[edge];
  }

  Rows<const A> in_place() const { return depth_ ? Rows<const A>{} : rows.in_place(); }

  const WideRows<A> rows;

 private:
  __attribute__((noinline)) const A* projected(const A* factors) const {
    int64_t at = 0;
    const auto take = [&]<int kCount>() JO_INLINE {
      for (; at + kCount * kLanes<A> <= width_; at += kCount * kLanes<A>) {
        Vec<A> sums[kCount] = {};
        for (int64_t k = 0; k < depth_; ++k) {
#pragma GCC unroll 8
          for (int i = 0; i < kCount; ++i) {
            sums[i] += load(projection_ + k * width_ + at + i * kLanes<A>) * factors[k];
          }
        }
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) store(&projected_[at + i * kLanes<A>], sums[i]);
      }
    };
    take.template operator()<8>();
    take.template operator()<4>();
    take.template operator()<1>();
    return projected_.data();
  }

  const int64_t depth_, width_;
  const A* projection_;
  const Scratch<A> projected_;
};

}  // namespace jagged::cpu
