// Quantising a row, with the roundings that torch makes. See table.h for the layout.
#pragma once

#include "declared/quantize_rows_v1.h"
#include "kernels/embedding/table.h"
#include "runtime/math.h"

namespace jagged {

struct QuantizeRows {
  Table from, to;

  explicit QuantizeRows(const declared::quantize_rows_v1& call)
      : from(call.table.matrix()), to(call.data.matrix(), call.bits) {
    expect(to.is_quantized() && to.rows == from.rows && to.width == from.width,
           "a quantised row for each row");
  }
};

class Coding {
 public:
  // A row without values has 0 for both.
  JO_SHARED Coding(Format format, float least, float most) : least_(least) {
    if (format == Format::kBytes) {
      scale_ = (most - least) / 255, inverse_ = 255 / (most - least + 1e-8f), top_ = 255;
      return;
    }
    least_ = widen(narrow<Float16>(least)), top_ = 15;
    scale_ = widen(narrow<Float16>((most - least_) / 15));
    if (scale_ == 0) scale_ = 1;
    inverse_ = 1 / scale_;
  }

  // NaN gives 0: it is in the scale too.
  JO_SHARED uint32_t code(float value) const {
    const float steps = (value - least_) * inverse_;
    return static_cast<uint32_t>(static_cast<int>(rintf(steps > 0 ? lesser(steps, top_) : 0)));
  }

  // Writes the end of a row, from `to` on.
  JO_SHARED void write(Format format, char* to) const {
    const bool is_wide = format == Format::kBytes;
    const uint64_t bits =
        is_wide ? bit_cast<uint32_t>(scale_) | uint64_t{bit_cast<uint32_t>(least_)} << 32
                : narrow<Float16>(scale_).bits | uint64_t{narrow<Float16>(least_).bits} << 16;
    for (int i = 0; i < (is_wide ? 8 : 4); ++i) to[i] = static_cast<char>(bits >> 8 * i);
  }

 private:
  float least_, scale_, inverse_, top_;
};

}  // namespace jagged
