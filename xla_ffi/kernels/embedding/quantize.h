// Quantising a row, with the roundings that torch makes. See table.h for the layout.
#pragma once

#include "declared/quantize_rows_v1.h"
#include "kernels/embedding/table.h"
#include "runtime/math.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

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
  Coding() = default;
  // A row without values has 0 for both.
  JO_SHARED Coding(Format format, float least, float most) : least_(least) {
    if (format == Format::kBytes) {
      scale_ = (most - least) / 255, inverse_ = 255 / (most - least + 1e-8f), top_ = 255;
      return;
    }
    least_ = in_float16(least, halves_[1]), top_ = 15;
    scale_ = in_float16((most - least_) / 15, halves_[0]);
    if (scale_ == 0) scale_ = in_float16(1, halves_[0]);
    inverse_ = 1 / scale_;
  }

  // The code, as a whole float. NaN gives 0: it is in the scale too.
  template <class V>
  JO_SHARED V code(V value) const {
    const V steps = (value - least_) * inverse_, top = constant<V>(top_);
    constexpr float kRounder = FloatBits<float>::kRounder;
    return (steps > 0 ? (steps < top ? steps : top) : V{}) + kRounder - kRounder;
  }

  // Writes the end of a row, from `to` on.
  JO_SHARED void write(Format format, char* to) const {
    if (format == Format::kBytes) {
      const float ends[] = {scale_, least_};
      memcpy(to, ends, sizeof ends);
    } else {
      memcpy(to, halves_, sizeof halves_);
    }
  }

 private:
  static JO_SHARED float in_float16(float value, Float16& half) {
#ifdef __F16C__
    half.bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
    return _cvtsh_ss(half.bits);
#else
    return widen(half = narrow<Float16>(value));
#endif
  }

  float least_, scale_, inverse_, top_;
  Float16 halves_[2] = {};
};

}  // namespace jagged
