// The GEMM micro-kernel: out [n, M] = left [n, K] @ right [K, M] + start, on one thread.
//
// The result is cut into tiles of 6 rows by 2 or 4 vectors, whose sums stay in registers over the
// whole depth. Each step broadcasts one element of each row of `left`, and multiplies it by the
// vectors of one row of `right`.
#include "kernels/matmul/tiles_cpu.h"

#include <array>

#include "kernels/matmul/pairs_cpu.h"

namespace jagged::cpu {
namespace {

constexpr int64_t kStripsAhead = 2;

// Hides a pointer's value from the optimiser. It would otherwise precompute every address of a tile
// and spill them all, which costs as much as a shallow tile does.
template <class T>
JO_HOST_DEVICE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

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

template <int kRows, int kVectors, class Terms, bool kLooksAhead, class A>
JO_HOST_DEVICE void multiply_tile(int64_t columns, int64_t depth, const Left<A>& left,
                                  const A* right, int64_t right_step, Rows<A> out,
                                  Rows<const A> start, BlockPrefetcher* ahead) {
  Vec<A> sums[kRows * kVectors];
#pragma GCC unroll 24
  for (Vec<A>& sum : sums) sum = Vec<A>{};
  const int64_t row_step = left.row_step, depth_step = left.depth_step;
  // With two base pointers, every row can be reached by one addressing mode.
  const A *upper = left.data, *lower = upper + (kRows > 3 ? 3 * row_step : 0);
  for (; depth > 0; --depth, upper += depth_step, lower += depth_step, right += right_step) {
    if (kLooksAhead && depth % BlockPrefetcher::kDepth == 0) ahead->step();
    Vec<A> factors[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) factors[v] = load(right + v * kLanes<A>);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      // GCC 12 under UBSan miscompiles this if the conditional is indexed directly.
      const A* base = row < 3 ? upper : lower;
      const Vec<A> factor = Terms::broadcast(base[row % 3 * row_step]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[row * kVectors + v] = Terms::add(sums[row * kVectors + v], factor, factors[v]);
      }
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
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row, start.data = opaque(start[1])) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sums[row * kVectors + v] += load(start.data + v * kLanes<A>);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row, out.data = opaque(out[1])) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) store(out.data + v * kLanes<A>, sums[row * kVectors + v]);
  }
}

template <class A>
struct TileArguments {
  const Extents& size;
  const Left<A>& left;
  const Right<A>& right;
  const Rows<A>& out;
  const Rows<const A>& start;
  BlockPrefetcher* ahead;
};

// Computes strips first:last, from `panel` on. Tiles are `kVectors` wide, but the last in a strip
// may be narrower.
template <int kRows, int kVectors, class Terms, bool kLooksAhead = false, class A>
__attribute__((noinline)) void multiply_strips(const TileArguments<A>& product, int64_t first,
                                               int64_t last, int64_t panel) {
  const auto& [size, left, right, out, start, ahead] = product;
  for (int64_t strip = first; strip < last; ++strip) {
    const int64_t row = strip * kTileRows;
    // The hardware does not foresee a strip's rows, as those are read side by side.
    for (int i = 0; left.is_cold && i < kRows; ++i) {
      prefetch_element(left.data, (strip + kStripsAhead) * left.strip_step + i * left.row_step,
                       size.depth * sizeof(A));
    }
    int64_t at = panel, column = panel * kPanel<A>;
    for (; size.columns - column > (kVectors - 1) * kLanes<A>; ++at, column += kPanel<A>) {
      multiply_tile<kRows, kVectors, Terms, kLooksAhead, A>(
          size.columns - column, size.depth,
          {left.data + strip * left.strip_step, left.row_step, left.depth_step},
          right.data + at * right.panel_step, right.depth_step, out.from(row, column),
          start.data == nullptr ? start : start.from(row, column), ahead);
    }
    if constexpr (kVectors > 1) {
      if (column >= size.columns) continue;
      constexpr auto narrower = &multiply_strips<kRows, kVectors - 1, Terms, kLooksAhead, A>;
      // If the product is one narrow panel, all strips go to the narrower kernel in one call.
      if (at == panel) return narrower(product, strip, last, at);
      narrower(product, strip, strip + 1, at);
    }
  }
}

}  // namespace

template <class A, class Terms>
void multiply_tiles(const Extents& size, const Left<A>& left, const Right<A>& right,
                    const Rows<A>& out, const Rows<const std::type_identity_t<A>>& start,
                    BlockPrefetcher* ahead) {
  static constexpr auto kShortStrips = []<size_t... kRow>(std::index_sequence<kRow...>) {
    return std::array{&multiply_strips<kRow + 1, kTileVectors, Terms, false, A>...};
  }(std::make_index_sequence<kTileRows - 1>());
  const TileArguments<A> product{size, left, right, out, start, ahead};
  const int64_t whole = size.rows / kTileRows, rest = size.rows % kTileRows;
  if (whole > 0 && ahead)
    multiply_strips<kTileRows, kTileVectors, Terms, true>(product, 0, whole, 0);
  if (whole > 0 && !ahead) multiply_strips<kTileRows, kTileVectors, Terms>(product, 0, whole, 0);
  if (rest > 0) kShortStrips[rest - 1](product, whole, whole + 1, 0);
}

template void multiply_tiles(const Extents&, const Left<float>&, const Right<float>&,
                             const Rows<float>&, const Rows<const float>&, BlockPrefetcher*);
template void multiply_tiles(const Extents&, const Left<double>&, const Right<double>&,
                             const Rows<double>&, const Rows<const double>&, BlockPrefetcher*);
#if JO_VECTOR_BYTES == 64
template void multiply_tiles<float, PairedTerms>(const Extents&, const Left<float>&,
                                                 const Right<float>&, const Rows<float>&,
                                                 const Rows<const float>&, BlockPrefetcher*);
#endif

}  // namespace jagged::cpu
