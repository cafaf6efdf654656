// Views of memory. They are plain values, so CUDA kernels take them as arguments.
#pragma once

#include <cstdint>

#include "runtime/dtype.h"
#include "runtime/pointer.h"

namespace jagged {

// A vector of int32 or int64. Choosing the width at run time costs one well-predicted branch and
// keeps index dtypes out of every kernel's template arguments.
struct Index {
  Pointer<void> data = nullptr;
  int64_t size = 0;
  bool wide = false;

  JO_SHARED int64_t operator[](int64_t i) const {
    return wide ? follow<const int64_t>(data)[i] : follow<const int32_t>(data)[i];
  }

  JO_SHARED void set(int64_t i, int64_t value) const {
    if (wide) {
      follow<int64_t>(data)[i] = value;
    } else {
      follow<int32_t>(data)[i] = static_cast<int32_t>(value);
    }
  }

  JO_SHARED int64_t largest_value() const { return wide ? INT64_MAX : INT32_MAX; }

  // Calls `body` with a typed pointer, for loops that should vectorise.
  template <class Body>
  decltype(auto) visit(Body&& body) const {
    return wide ? body(follow<int64_t>(data)) : body(follow<int32_t>(data));
  }
};

struct Matrix {
  Pointer<void> data = nullptr;
  int64_t rows = 0;
  int64_t width = 0;
  DType dtype = DType::kFloat32;
  // In elements. They are those of a packed matrix unless the operand's declaration allows others.
  int64_t stride = width, column_stride = 1;

  template <class T>
  JO_STEP T* as() const {
    return follow<T>(data);
  }
  // The same, for launch code.
  template <class T>
  Pointer<T> pointer() const {
    return pointer_cast<T>(data);
  }

  int64_t row_bytes() const { return width * bytes_of(dtype); }
  int64_t stride_bytes() const { return stride * bytes_of(dtype); }
  // The elements from the first to the last, which may all be read.
  JO_SHARED int64_t span() const {
    return rows == 0 || width == 0 ? 0 : (rows - 1) * stride + (width - 1) * column_stride + 1;
  }
  // A packed matrix of int32 or int64, row after row.
  Index index() const;
  // Complex numbers add up as pairs of reals, if their rows are packed.
  Matrix as_reals() const {
    if (dtype == DType::kComplex64) return {data, rows, 2 * width, DType::kFloat32, 2 * stride};
    if (dtype == DType::kComplex128) return {data, rows, 2 * width, DType::kFloat64, 2 * stride};
    return *this;
  }
  bool has_rows_like(const Matrix& other) const {
    return width == other.width && dtype == other.dtype;
  }
  bool is_like(const Matrix& other) const { return rows == other.rows && has_rows_like(other); }
};

// One element's bytes, repeated to fill 16, so that any aligned word of it is a valid pattern.
struct alignas(16) Fill {
  unsigned char bytes[16] = {};

  template <class T>
  static Fill of(T element) {
    Fill fill;
    for (size_t at = 0; at < sizeof fill; at += sizeof element) {
      memcpy(fill.bytes + at, &element, sizeof element);
    }
    return fill;
  }

  template <class T>
  JO_SHARED T as() const {
    T value;
    memcpy(&value, bytes, sizeof value);
    return value;
  }
};

}  // namespace jagged
