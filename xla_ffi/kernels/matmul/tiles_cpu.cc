#include "kernels/matmul/tiles_cpu.h"

#include <array>

namespace jagged::cpu {
namespace {

template <class A>
__attribute__((noinline)) void finish_ragged_tile(const A* sums, int rows, int64_t columns,
                                                  Rows<A> out, Rows<const A> start) {
  for (int row = 0; row < rows; ++row, sums += kPanel<A>) {
    if (start.data == nullptr) {
      copy_bytes(out[row], sums, columns * sizeof(A));
      continue;
    }
    int64_t column = 0;
    for (; column + kLanes<A> <= columns; column += kLanes<A>) {
      store(out[row] + column, load(sums + column) + load(start[row] + column));
    }
    for (; column < columns; ++column) out[row][column] = sums[column] + start[row][column];
  }
}

template <int kRows, int kVectors, class A>
JO_SHARED void multiply_tile(int64_t columns, int64_t depth, const Left<A>& left, const A* right,
                             int64_t right_step, Rows<A> out, Rows<const A> start) {
  Vec<A> sums[kRows * kVectors];
#pragma GCC unroll 24
  for (Vec<A>& sum : sums) sum = Vec<A>{};
  const int64_t row_step = left.row_step, depth_step = left.depth_step;
  // Two bases put every row within reach of an addressing mode.
  const A *upper = left.data, *lower = upper + (kRows > 3 ? 3 * row_step : 0);
  for (; depth > 0; --depth, upper += depth_step, lower += depth_step, right += right_step) {
    Vec<A> factors[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) factors[v] = load(right + v * kLanes<A>);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vec<A> factor = splat<A>((row < 3 ? upper : lower)[row % 3 * row_step]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[row * kVectors + v] += factor * factors[v];
    }
  }
  if (columns < kVectors * kLanes<A>) {
    alignas(kCacheLine) A spilled[kRows * kPanel<A>];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      store(spilled + i / kVectors * kPanel<A> + i % kVectors * kLanes<A>, sums[i]);
    }
    return finish_ragged_tile(spilled, kRows, columns, out, start);
  }
  if (start.data != nullptr) {
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] += load(start[i / kVectors] + i % kVectors * kLanes<A>);
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(out[i / kVectors] + i % kVectors * kLanes<A>, sums[i]);
  }
}

// Tiles of `kVectors` while the columns need that many, and then one narrower tile.
template <int kRows, int kVectors, class A>
__attribute__((noinline)) void multiply_strip(int64_t columns, int64_t depth, const Left<A>& left,
                                              Right<A> right, Rows<A> out, Rows<const A> start) {
  for (; columns > (kVectors - 1) * kLanes<A>; columns -= kPanel<A>) {
    multiply_tile<kRows, kVectors>(columns, depth, left, right.data, right.depth_step, out, start);
    right.data += right.panel_step;
    out.data += kPanel<A>;
    if (start.data != nullptr) start.data += kPanel<A>;
  }
  if constexpr (kVectors > 1) {
    if (columns > 0) multiply_strip<kRows, kVectors - 1>(columns, depth, left, right, out, start);
  }
}

}  // namespace

template <class A>
void multiply_tiles(const Extents& size, const Left<A>& left, const Right<A>& right,
                    const Rows<A>& out, const Rows<const std::type_identity_t<A>>& start) {
  static constexpr auto kStrips = []<size_t... kRow>(std::index_sequence<kRow...>) {
    return std::array{&multiply_strip<kRow + 1, kTileVectors, A>...};
  }(std::make_index_sequence<kTileRows>());
  Left<A> strip = left;
  for (int64_t row = 0; row < size.rows; row += kTileRows, strip.data += left.strip_step) {
    kStrips[lesser<int64_t>(kTileRows, size.rows - row) - 1](size.columns, size.depth, strip, right,
                                                             out.from(row, 0), start.from(row, 0));
  }
}

template void multiply_tiles(const Extents&, const Left<float>&, const Right<float>&,
                             const Rows<float>&, const Rows<const float>&);
template void multiply_tiles(const Extents&, const Left<double>&, const Right<double>&,
                             const Rows<double>&, const Rows<const double>&);

}  // namespace jagged::cpu
