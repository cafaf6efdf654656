// The operands, results and parameters of the matrix products, checked, for every back end.
#pragma once

#include "kernels/keys.h"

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

// (values [N, K], offsets [S + 1], weights [S, K, M], and with `has_bias` bias [S, M]) -> [N, M].
// With `transposed`, weights are [S, M, K]. Slack gets 0.
struct JaggedMatmul {
  Matrix values, out, bias;
  Index offsets;
  Stack weights;
  bool transposed;
  std::string_view name;

  explicit JaggedMatmul(const Call& call)
      : values(call.input(0).matrix()),
        out(call.output(0).matrix()),
        offsets(call.input(1).index()),
        weights(Stack::of(call.input(2))),
        transposed(call.flag("transposed")),
        name(call.text("name")) {
    expect(values.dtype == out.dtype && weights.dtype == out.dtype, "floats of one dtype");
    expect(offsets.size == weights.count + 1, "one more offset than there are matrices");
    expect(out.rows == values.rows && (transposed ? weights.width : weights.rows) == values.width &&
               (transposed ? weights.rows : weights.width) == out.width,
           "matrices that can be multiplied");
    if (!call.flag("has_bias")) return;
    bias = call.input(3).matrix();
    expect(bias.rows == weights.count && bias.has_rows_like(out), "a row of bias for each segment");
  }
};

// (x [N, K], y [N, M], offsets [S + 1]) -> [S, K, M]: each segment's x, transposed, times its y.
struct JaggedOuter {
  Matrix x, y;
  Index offsets;
  Stack out;
  std::string_view name;

  explicit JaggedOuter(const Call& call)
      : x(call.input(0).matrix()),
        y(call.input(1).matrix()),
        offsets(call.input(2).index()),
        out(Stack::of(call.output(0))),
        name(call.text("name")) {
    expect(x.dtype == out.dtype && y.dtype == out.dtype, "floats of one dtype");
    expect(offsets.size == out.count + 1, "one more offset than there are matrices");
    expect(x.rows == y.rows && out.rows == x.width && out.width == y.width,
           "matrices that can be multiplied");
  }
};

}  // namespace jagged
