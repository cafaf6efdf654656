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

// How a product takes its terms: one at a time, or else as in pairs_cpu.h.
struct SingleTerms {
  static constexpr int kEach = 1;

  template <class A>
  static JO_SHARED Vec<A> spread(A term) {
    return splat<A>(term);
  }
  template <class V>
  static JO_SHARED V add(V sum, V left, V right) {
    return sum + left * right;
  }
  template <class T>
  static JO_SHARED Vec<T> across(const T* from, int64_t, bool, const T* end) {
    return load_before(from, end);
  }
};

// Lines of memory that are needed next, and are fetched a little at a time during a product.
class Lookahead {
 public:
  Lookahead() = default;
  // All of it is to be fetched in `steps` calls of `step`.
  Lookahead(const char* first, int64_t lines, int64_t line_bytes, int64_t line_step, int64_t steps)
      : line_(reinterpret_cast<uintptr_t>(first)),
        lines_(lines),
        line_bytes_(line_bytes),
        line_step_(line_step),
        each_(lesser<int64_t>(kMostEach,
                              ceil_div(lines * ceil_div(line_bytes, kCacheLine), steps))) {}

  // A tile takes a step for every so much depth.
  static constexpr int64_t kDepth = 8;

  JO_SHARED void step() {
    for (int64_t left = each_; left > 0 && lines_ > 0; --left) {
      __builtin_prefetch(reinterpret_cast<const void*>(line_ + at_), 0, kFar);
      if ((at_ += kCacheLine) >= line_bytes_) at_ = 0, line_ += line_step_, --lines_;
    }
  }

 private:
  // More would wait for memory.
  static constexpr int64_t kMostEach = 16;

  uintptr_t line_ = 0;
  int64_t at_ = 0, lines_ = 0, line_bytes_ = 0, line_step_ = 0, each_ = 0;
};

// out = left * right + start, for float or double. `start` may be `out`, or empty. Each element's
// terms are added in order of depth and `start` last, wherever in a tile the element falls.
template <class A, class Terms = SingleTerms>
void multiply_tiles(const Extents& size, const Left<A>& left, const Right<A>& right,
                    const Rows<A>& out, const Rows<const std::type_identity_t<A>>& start = {},
                    Lookahead* ahead = nullptr);

}  // namespace jagged::cpu
