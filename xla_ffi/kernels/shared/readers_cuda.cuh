// How a sweep reads rows. A reader has an `Element` type, and works in three steps:
//
// - `locate(row)` gives a `Place`, once for each row.
// - `stage<kCount>(to, place, column)` starts to copy `Staged<kCount>` to shared memory.
// - `values<kCount>(staged, place, column)` has an entry for each of the columns from `column` on,
//   which is pushed to that column's reducer.
#pragma once

#include "runtime/cuda/kernel.cuh"
#include "runtime/cuda/ptx.cuh"

namespace jagged::cuda {

// For a reader that needs only a row's number, and stages its values as they are.
struct ByRow {
  using Place = int64_t;
  static constexpr int kMostBlocks = 4;  // On an SM, for the registers that it needs.

  JO_DEVICE Place locate(int64_t row) const { return row; }

  template <int kCount, class Staged>
  JO_DEVICE Staged values(const Staged& staged, Place, int64_t) const {
    return staged;
  }
};

template <class T>
struct RowReader : ByRow {
  using Element = T;
  template <int kCount>
  using Staged = Pack<T, kCount>;

  Pointer<const T> data;
  int64_t stride;

  explicit RowReader(const Matrix& matrix) : data(matrix.pointer<T>()), stride(matrix.stride) {}

  template <int kCount>
  JO_DEVICE Pack<T, kCount> read(int64_t row, int64_t column) const {
    return load<kCount>(data + row * stride + column);
  }

  template <int kCount>
  JO_DEVICE void stage(Pack<T, kCount>* to, int64_t row, int64_t column) const {
    if constexpr (sizeof *to < 4) {
      *to = read<kCount>(row, column);
    } else {
      copy_async<sizeof *to>(to, data + row * stride + column);
    }
  }
};

// Reads two matrices, as `Value{first, second}`.
template <class T, class Value>
struct PairReader : ByRow {
  using Element = T;
  RowReader<T> first, second;

  PairReader(const Matrix& first, const Matrix& second) : first(first), second(second) {}

  template <int kCount>
  struct Staged {
    Pack<T, kCount> first, second;
    JO_DEVICE Value operator[](int i) const { return {first[i], second[i]}; }
  };

  template <int kCount>
  JO_DEVICE void stage(Staged<kCount>* to, int64_t row, int64_t column) const {
    first.stage(&to->first, row, column);
    second.stage(&to->second, row, column);
  }
};

}  // namespace jagged::cuda
