// The register-blocked GEMM micro-kernel behind every matrix product and attention on the CPU. Its
// operands should already be in cache.
#pragma once

#include "runtime/cpu/simd.h"

namespace jagged::cpu {

// The tile size is chosen so that its sums, one row of the right operand and one broadcast value
// nearly fill the 16 or 32 vector registers.
inline constexpr int kTileRows = 6;
#if JO_VECTOR_BYTES == 64 || defined(__aarch64__)
inline constexpr int kTileVectors = 4;
#else
inline constexpr int kTileVectors = 2;
#endif

// A panel is the columns that one tile covers, and a strip is the rows that it covers.
template <class T>
inline constexpr int64_t kPanel = kTileVectors * kLanes<T>;

// Element (i, d) is data[i / kTileRows * strip_step + i % kTileRows * row_step + d * depth_step].
template <class A>
struct Left {
  const A* data;
  int64_t row_step, depth_step, strip_step = kTileRows * row_step;
  bool is_cold = false;  // Whether to prefetch its rows, which must then be contiguous.

  static Left cold(const A* data, int64_t row_step) {
    return {data, row_step, 1, kTileRows * row_step, true};
  }
};

// Element (d, j) is data[d * depth_step + j / kPanel * panel_step + j % kPanel]. Rows are read in
// whole vectors, and the values past the last column do not matter.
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

// The policy for a product with one term in each lane. pairs_cpu.h has the other, with two.
struct SingleTerms {
  static constexpr int kTermsPerLane = 1;

  template <class A>
  static JO_HOST_DEVICE Vec<A> broadcast(A term) {
    return splat<A>(term);
  }
  template <class V>
  static JO_HOST_DEVICE V add(V sum, V left, V right) {
    return sum + left * right;
  }
  template <class T>
  static JO_HOST_DEVICE Vec<T> load_terms(const T* from, int64_t, bool, const T* end) {
    return load_before(from, end);
  }
};

// Prefetches the next block of an operand into L2, a few cache lines at a time, during a product.
class BlockPrefetcher {
 public:
  BlockPrefetcher() = default;
  // The whole block is to be prefetched within `steps` calls of `step`.
  BlockPrefetcher(const char* first, int64_t lines, int64_t line_bytes, int64_t line_step,
                  int64_t steps)
      : line_(reinterpret_cast<uintptr_t>(first)),
        lines_(lines),
        line_bytes_(line_bytes),
        line_step_(line_step),
        lines_per_step_(min<int64_t>(kMaxLinesPerStep,
                                     ceil_div(lines * ceil_div(line_bytes, kCacheLine), steps))) {}

  // The micro-kernel calls `step` once in this many terms.
  static constexpr int64_t kDepth = 8;

  // The block to go on with after this one.
  BlockPrefetcher* next = nullptr;

  JO_HOST_DEVICE void step() {
    if (lines_ == 0 && next) *this = *next;
    for (int64_t left = lines_per_step_; left > 0 && lines_ > 0; --left) {
      __builtin_prefetch(reinterpret_cast<const void*>(line_ + at_), 0, kIntoL2);
      if ((at_ += kCacheLine) >= line_bytes_) at_ = 0, line_ += line_step_, --lines_;
    }
  }

 private:
  // More prefetches at once would stall, waiting for memory.
  static constexpr int64_t kMaxLinesPerStep = 16;

  uintptr_t line_ = 0;
  int64_t at_ = 0, lines_ = 0, line_bytes_ = 0, line_step_ = 0, lines_per_step_ = 0;
};

// out = left @ right + start, for float or double. `start` may be `out`, or empty. Each element's
// terms are added in order of depth, and `start` last, wherever in a tile the element falls.
template <class A, class Terms = SingleTerms>
void multiply_tiles(const Extents& size, const Left<A>& left, const Right<A>& right,
                    const Rows<A>& out, const Rows<const std::type_identity_t<A>>& start = {},
                    BlockPrefetcher* ahead = nullptr);

}  // namespace jagged::cpu
