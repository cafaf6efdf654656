// The operands, results and parameters of the matrix products, checked, for every back end.
#pragma once

#include "declared/jagged_matmul_v1.h"
#include "declared/jagged_outer_v1.h"
#include "runtime/grouping.h"

namespace jagged {

// A contiguous array of three axes: `count` matrices.
struct Stack {
  void* data = nullptr;
  int64_t count = 0, rows = 0, width = 0;
  DType dtype = DType::kFloat32;

  static Stack of(const Array& array) {
    expect(array.rank == 3, "an array of three axes");
    return {array.data, array.shape[0], array.shape[1], array.shape[2], array.dtype};
  }

  template <class T>
  JO_SHARED T* at(int64_t matrix) const {
    return static_cast<T*>(data) + matrix * rows * width;
  }

  Matrix flat() const { return {data, count, rows * width, dtype}; }
  bool is_like(const Stack& other) const {
    return rows == other.rows && width == other.width && flat().is_like(other.flat());
  }
};

// (values [N, K], offsets [S + 1], weights [S, K, M], and perhaps bias [S, M]) -> [N, M].
// With `transposed`, weights are [S, M, K]. Slack gets 0.
struct JaggedMatmul {
  Matrix values, out, bias;
  Index offsets;
  Stack weights;
  bool transposed;
  std::string_view name;

  explicit JaggedMatmul(const declared::jagged_matmul_v1& call)
      : values(call.values.matrix()),
        out(call.out.matrix()),
        offsets(call.offsets.index()),
        weights(Stack::of(call.weights)),
        transposed(call.transposed),
        name(call.name) {
    expect(values.dtype == out.dtype && weights.dtype == out.dtype, "floats of one dtype");
    expect(offsets.size == weights.count + 1, "one more offset than there are matrices");
    expect(out.rows == values.rows && (transposed ? weights.width : weights.rows) == values.width &&
               (transposed ? weights.rows : weights.width) == out.width,
           "matrices that can be multiplied");
    if (!call.bias) return;
    bias = call.bias->matrix();
    expect(bias.rows == weights.count && bias.has_rows_like(out), "a row of bias for each segment");
  }
};

// (x [N, K], y [N, M], offsets [S + 1]) -> [S, K, M]: each segment's x, transposed, times its y.
struct JaggedOuter {
  Matrix x, y;
  Index offsets;
  Stack out;
  std::string_view name;

  explicit JaggedOuter(const declared::jagged_outer_v1& call)
      : x(call.x.matrix()),
        y(call.y.matrix()),
        offsets(call.offsets.index()),
        out(Stack::of(call.out)),
        name(call.name) {
    expect(x.dtype == out.dtype && y.dtype == out.dtype, "floats of one dtype");
    expect(offsets.size == out.count + 1, "one more offset than there are matrices");
    expect(x.rows == y.rows && out.rows == x.width && out.width == y.width,
           "matrices that can be multiplied");
  }
};

}  // namespace jagged
