// The register-blocked core of every matrix product on CPU, for operands that are in cache.
#pragma once

#include "runtime/cpu/simd.h"

namespace jagged::cpu {

// A tile's sums, a row of the right operand and one broadcast fill the 16 or 32 registers.
inline constexpr int kTileRows = 6;
#if JO_VECTOR_BYTES == 64 || defined(__aarch64__)
inline constexpr int kTileVectors = 4;
#else
inline constexpr int kTileVectors = 2;
#endif

// A panel is the columns that one tile covers, and a strip is its rows.
template <class T>
inline constexpr int64_t kPanel = kTileVectors * kLanes<T>;

// Element (i, d) is data[i / kTileRows * strip_step + i % kTileRows * row_step + d * depth_step].
template <class A>
struct Left {
  const A* data;
  int64_t row_step, depth_step, strip_step = kTileRows * row_step;
};

// Element (d, j) is data[d * depth_step + j / kPanel * panel_step + j % kPanel]. Rows are read in
// whole vectors, and what lies past the last column does not matter.
template <class A>
struct Right {
  const A* data;
  int64_t depth_step, panel_step = kPanel<A>;
};

template <class T>
struct Rows {
  T* data = nullptr;
  int64_t step = 0;

  T* operator[](int64_t row) const { return data + row * step; }
  Rows from(int64_t row, int64_t column) const { return {(*this)[row] + column, step}; }
  operator Rows<const T>() const
    requires(!std::is_const_v<T>)
  {
    return {data, step};
  }
};

struct Extents {
  int64_t rows, columns, depth;
};

// out = left * right + start, for float or double. `start` may be `out`, or empty. Each element's
// terms are added in order of depth and `start` last, wherever in a tile the element falls.
template <class A>
void multiply_tiles(const Extents& size, const Left<A>& left, const Right<A>& right,
                    const Rows<A>& out, const Rows<const std::type_identity_t<A>>& start = {});

}  // namespace jagged::cpu
