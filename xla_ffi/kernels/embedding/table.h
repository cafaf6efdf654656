// An embedding table, of floats or of quantised rows, for every back end.
//
// A quantised row holds its codes, and then a scale and its least value: as float32 after bytes,
// and as float16 after nibbles, of which the low one comes first. This is torch's layout.
#pragma once

#include "runtime/call.h"

namespace jagged {

enum class Format : char { kFloat16, kBFloat16, kFloat32, kFloat64, kBytes, kNibbles };

struct Table {
  Pointer<char> data = nullptr;
  int64_t rows = 0, width = 0;
  int64_t stride = 0, column_stride = 0;  // In bytes.
  Format format = Format::kFloat32;

  Table() = default;
  // Floats have 0 `bits`.
  explicit Table(const Matrix& matrix, int64_t bits = 0)
      : data(matrix.pointer<char>()),
        rows(matrix.rows),
        width(matrix.width),
        stride(matrix.stride_bytes()),
        column_stride(matrix.column_stride * bytes_of(matrix.dtype)) {
    if (bits == 0) {
      expect(matrix.dtype >= DType::kFloat16 && matrix.dtype <= DType::kFloat64,
             "tables of floats");
      format = Format(static_cast<int>(matrix.dtype) - static_cast<int>(DType::kFloat16));
      return;
    }
    expect((bits == 8 || bits == 4) && matrix.dtype == DType::kUint8 && width >= bits,
           "quantised rows of bytes that end in two floats");
    format = bits == 8 ? Format::kBytes : Format::kNibbles;
    width = (width - bits) * (8 / bits);
  }

  JO_SHARED bool is_quantized() const { return format >= Format::kBytes; }
  JO_SHARED int element_bytes() const {
    return is_quantized()                ? 1
           : format <= Format::kBFloat16 ? 2
           : format == Format::kFloat32  ? 4
                                         : 8;
  }
  JO_SHARED bool has_packed_rows() const { return column_stride == element_bytes(); }
  JO_STEP char* row(int64_t number) const { return data + number * stride; }

  // One value, at any strides.
  template <class A>
  JO_SHARED A value(const char* own_row, int64_t column) const {
    if (format == Format::kBytes) {
      return decoded(byte(own_row, column), unaligned<float>(own_row, width),
                     unaligned<float>(own_row, width + 4));
    }
    if (format == Format::kNibbles) {
      return decoded(byte(own_row, column / 2) >> (column % 2 * 4) & 15,
                     widen(unaligned<Float16>(own_row, width / 2)),
                     widen(unaligned<Float16>(own_row, width / 2 + 2)));
    }
    const void* at = own_row + column * column_stride;
    if (format == Format::kFloat16) return widen(*static_cast<const Float16*>(at));
    if (format == Format::kBFloat16) return widen(*static_cast<const BFloat16*>(at));
    if (format == Format::kFloat32) return *static_cast<const float*>(at);
    return static_cast<A>(*static_cast<const double*>(at));
  }

  static JO_SHARED float decoded(uint32_t code, float scale, float least) {
    return static_cast<float>(code) * scale + least;
  }

 private:
  JO_SHARED uint32_t byte(const char* own_row, int64_t at) const {
    return static_cast<uint8_t>(own_row[at * column_stride]);
  }

  template <class T>
  JO_SHARED T unaligned(const char* own_row, int64_t at) const {
    uint32_t bits = 0;
    JO_UNROLL
    for (int i = 0; i < int{sizeof(T)}; ++i) bits |= byte(own_row, at + i) << 8 * i;
    return bit_cast<T>(static_cast<std::conditional_t<kIsHalf<T>, uint16_t, uint32_t>>(bits));
  }
};

}  // namespace jagged
