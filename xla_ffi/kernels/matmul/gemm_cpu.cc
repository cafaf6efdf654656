#include "kernels/matmul/gemm_cpu.h"

namespace jagged::cpu {
namespace {

// Rows of the left operand that are packed at once: whole strips, and whole cache lines.
constexpr int64_t kGroupRows = 96;

// Blocks are summed apart and then added up. This many keep a float32 sum within 1e-4.
constexpr int64_t kLongestDepth = 256 * kBlockDepth;

// Rows further apart than this fall in too few cache sets to be read in place down a column.
constexpr int64_t kWidestInPlace = 512;

}  // namespace

template <class T>
Left<Accum<T>> Gemm<T>::pack_left(const Operand<T>& left, int64_t rows, int64_t depth) {
  if constexpr (!kIsHalf<T>) {
    if (!left.transposed) return {left.data, left.step, 1};
    if (left.step * int64_t{sizeof(T)} <= kWidestInPlace) return {left.data, 1, left.step};
  }
  if (!left.transposed) {
    const Rows<A> packed{left_.reserve(rows * whole_vectors<T>(depth)), whole_vectors<T>(depth)};
    for (int64_t row = 0; row < rows; ++row) {
      widen_row(packed[row], left.from(row, 0).data, depth, left.end);
    }
    return {packed.data, packed.step, 1};
  }
  // A strip takes whole vectors at each depth, and the next depth writes over the excess.
  const int64_t strip_step = depth * kTileRows + kLanes<T>, strips = ceil_div(rows, kTileRows);
  A* packed = left_.reserve(strips * strip_step);
  for (int64_t d = 0; d < depth; ++d) {
    const T* from = left.from(0, d).data;
    prefetch_element(from, 8 * left.step, rows * sizeof(T));
    for (int64_t strip = 0; strip < strips; ++strip) {
      A* to = packed + strip * strip_step + d * kTileRows;
      for (int i = 0; i < kTileRows && strip * kTileRows + i < rows; i += kLanes<T>) {
        store(to + i, load_before(from + strip * kTileRows + i, left.end));
      }
    }
  }
  return {packed, 1, kTileRows, strip_step};
}

template <class T>
Right<Accum<T>> Gemm<T>::pack_right(const Operand<T>& right, const Extents& size) {
  const auto [rows, columns, depth] = size;
  if constexpr (!kIsHalf<T>) {
    if (!right.transposed && right.step * int64_t{sizeof(T)} <= kWidestInPlace &&
        right.end - right.from(depth - 1, 0).data >= whole_vectors<T>(columns)) {
      return {right.data, right.step};
    }
  }
  // The extra row keeps panels from sharing their cache sets.
  const int64_t panel_step = (whole_vectors<T>(depth) + 1) * kPanel<T>;
  A* packed = right_.reserve(ceil_div(columns, kPanel<T>) * panel_step);
  if (right.transposed) {
    A* panel = packed;
    for (int64_t column = 0; column < columns; column += kPanel<T>, panel += panel_step) {
      transpose<T>({panel, kPanel<T>}, {right.from(0, column).data, right.step},
                   lesser(kPanel<T>, columns - column), depth, right.end);
    }
  } else {
    for (int64_t d = 0; d < depth; ++d) {
      const T* from = right.from(d, 0).data;
      prefetch_element(from, 4 * right.step, columns * sizeof(T));
      A* to = packed + d * kPanel<T>;
      int64_t column = 0;
      for (; column + kPanel<T> <= columns; column += kPanel<T>, to += panel_step) {
#pragma GCC unroll 4
        for (int i = 0; i < kPanel<T>; i += kLanes<T>) store(to + i, load(from + column + i));
      }
      widen_row(to, from + column, columns - column, right.end);
    }
  }
  return {packed, kPanel<T>, panel_step};
}

template <class T>
const Accum<T>* Gemm<T>::widen_bias(const T* bias, int64_t columns) {
  if constexpr (kIsHalf<T>) {
    if (bias == nullptr) return nullptr;
    A* wide = bias_.reserve(whole_vectors<T>(columns));
    widen_row(wide, bias, columns, bias + columns);
    return wide;
  } else {
    return bias;
  }
}

template <class T>
template <class Out>
void Gemm<T>::multiply_by_halves(const Extents& size, const Operand<T>& left,
                                 const Operand<T>& right, const Rows<Out>& out, const T* bias) {
  const auto [rows, columns, depth] = size;
  const int64_t half = depth / 2;
  const Scratch<A> head(rows * columns), tail(rows * columns);
  multiply<A>({rows, columns, half}, left, right, {head.data(), columns}, bias);
  multiply<A>({rows, columns, depth - half}, left.from(0, half), right.from(half, 0),
              {tail.data(), columns});
  for (int64_t i = 0; i < rows * columns; ++i) {
    out[i / columns][i % columns] = narrow<Out>(head[i] + tail[i]);
  }
}

template <class T>
template <class Out>
void Gemm<T>::multiply(const Extents& size, const Operand<T>& left, const Operand<T>& right,
                       const Rows<Out>& out, const T* bias) {
  const auto [rows, columns, depth] = size;
  if (depth > kLongestDepth) return multiply_by_halves(size, left, right, out, bias);
  if (depth == 0) {
    for (int64_t row = 0; row < rows; ++row) set_bytes(out[row], 0, columns * sizeof(Out));
    for (int64_t i = 0; bias != nullptr && i < rows * columns; ++i) {
      out[i / columns][i % columns] = narrow<Out>(widen(bias[i % columns]));
    }
    return;
  }
  const Rows<const A> bias_rows{widen_bias(bias, columns), 0};
  // Half results wait in float32: a group at a time, or all of them if there are several blocks.
  const bool keeps_all = !kIsHalf<Out> || depth > kBlockDepth;
  Rows<A> all_sums;
  if constexpr (kIsHalf<Out>) {
    const int64_t step = whole_vectors<T>(columns);
    all_sums = {sums_.reserve((keeps_all ? rows : lesser(rows, kGroupRows)) * step), step};
  } else {
    all_sums = out;
  }
  for (int64_t d = 0; d < depth; d += kBlockDepth) {
    const int64_t block = lesser(kBlockDepth, depth - d);
    const Right<A> panels = pack_right(right.from(d, 0), {rows, columns, block});
    for (int64_t row = 0; row < rows; row += kGroupRows) {
      const int64_t group = lesser(kGroupRows, rows - row);
      const Rows<A> sums = all_sums.from(keeps_all ? row : 0, 0);
      multiply_tiles({group, columns, block}, pack_left(left.from(row, d), group, block), panels,
                     sums, d == 0 ? bias_rows : sums);
      if (!kIsHalf<Out> || d + block < depth) continue;
      for (int64_t i = 0; i < group; ++i) narrow_row(out[row + i], sums[i], columns);
    }
  }
}

#define JO_INSTANTIATE(T, Out)                                                          \
  template void Gemm<T>::multiply(const Extents&, const Operand<T>&, const Operand<T>&, \
                                  const Rows<Out>&, const T*)
JO_INSTANTIATE(Float16, Float16);
JO_INSTANTIATE(Float16, float);
JO_INSTANTIATE(BFloat16, BFloat16);
JO_INSTANTIATE(BFloat16, float);
JO_INSTANTIATE(float, float);
JO_INSTANTIATE(double, double);

}  // namespace jagged::cpu
