// Copies that widen, narrow or transpose operands into the layouts that tiles read best.
#pragma once

#include "kernels/matmul/tiles_cpu.h"

namespace jagged::cpu {

// `count` elements, rounded up to whole vectors.
template <class T>
JO_SHARED int64_t whole_vectors(int64_t count) {
  return ceil_div(count, kLanes<T>) * kLanes<T>;
}

// Writes whole vectors. `end` is the end of the array that `from` is in.
template <class T>
JO_SHARED void widen_row(Accum<T>* to, const T* from, int64_t count, const T* end) {
  int64_t at = 0;
  for (; at + kLanes<T> <= count; at += kLanes<T>) store(to + at, load(from + at));
  if (at < count) store(to + at, load_before(from + at, end));
}

// Reads whole vectors.
template <class T>
JO_SHARED void narrow_row(T* to, const Accum<T>* from, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes<T>)
    store_first(to + at, load(from + at), count - at);
}

// Swaps, in every square of 2 * kDistance lanes and vectors, the two quarters off the diagonal.
template <int kDistance, class V, int kCount>
JO_SHARED void swap_quarters(V (&square)[kCount]) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) {
    if (i & kDistance) continue;
    const V a = square[i], b = square[i + kDistance];
    [&]<size_t... kLane>(std::index_sequence<kLane...>) __attribute__((always_inline)) {
      square[i] = V{(kLane & kDistance ? b[kLane ^ kDistance] : a[kLane])...};
      square[i + kDistance] = V{(kLane & kDistance ? b[kLane] : a[kLane ^ kDistance])...};
    }(std::make_index_sequence<kCount>());
  }
  if constexpr (kDistance > 1) swap_quarters<kDistance / 2>(square);
}

// to[j][i] = from[i][j] for `rows` by `columns` of `from`, both rounded up to whole vectors in
// `to`. Rows past the last count as 0.
template <class T>
__attribute__((noinline)) void transpose(Rows<Accum<T>> to, Rows<const T> from, int64_t rows,
                                         int64_t columns, const T* end) {
  constexpr int kSide = kLanes<T>;
  for (int64_t row = 0; row < rows; row += kSide) {
    for (int64_t column = 0; column < columns; column += kSide) {
      const Rows<const T> corner = from.from(row, column);
      Vec<T> square[kSide];
      if (row + kSide <= rows && end - corner[kSide - 1] >= kSide) {
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) square[i] = load(corner[i]);
      } else {
        Vec<T> ragged[kSide];
        for (int i = 0; i < kSide; ++i) {
          ragged[i] = row + i < rows ? load_before(corner[i], end) : Vec<T>{};
        }
#pragma GCC unroll 16
        for (int i = 0; i < kSide; ++i) square[i] = ragged[i];
      }
      swap_quarters<kSide / 2>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kSide; ++i) store(to[column + i] + row, square[i]);
    }
  }
}

// Scratch space that a task keeps from one segment to the next.
template <class A>
class Buffer {
 public:
  // Growing loses the contents.
  A* reserve(int64_t count) {
    if (count > capacity_) {
      capacity_ = greater(count, 2 * capacity_);
      storage_ = Scratch<A>(capacity_);
    }
    return storage_.data();
  }

 private:
  Scratch<A> storage_;
  int64_t capacity_ = 0;
};

}  // namespace jagged::cpu
