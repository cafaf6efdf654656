// out [n, M] = left [n, K] @ right [K, M] + bias [M] for a column-major `right`, on one thread. It
// is computed as the transpose:
//
//   out.T [M, n] = right.T [M, K] @ left.T [K, n]
//
// So only the small operand is packed. The large one is read once, in memory order, and the
// arithmetic on one strip hides the wait for a later one.
#include "kernels/matmul/swapped_cpu.h"

#include <algorithm>

#include "runtime/routes.h"

namespace jagged::cpu {
namespace {

// A tile that is one vector wide needs this many rows, or each sum waits for its last addition.
constexpr int kTallRows = 2 * kTileRows;

template <class Terms, class A>
__attribute__((noinline)) void multiply_tall_tile(int64_t depth, Rows<const A> left, const A* right,
                                                  A* out, bool adds,
                                                  BlockPrefetcher& shared_ahead) {
  Vec<A> sums[kTallRows] = {};
  BlockPrefetcher ahead = shared_ahead;
  for (int64_t d = 0; d < depth; ++d) {
    if (d % BlockPrefetcher::kDepth == 0) ahead.step();
    const Vec<A> factor = load(right + d * kLanes<A>);
#pragma GCC unroll 12
    for (int row = 0; row < kTallRows; ++row) {
      sums[row] = Terms::add(sums[row], Terms::broadcast(left[row][d]), factor);
    }
  }
  shared_ahead = ahead;
#pragma GCC unroll 12
  for (int row = 0; row < kTallRows; ++row, out += kLanes<A>) {
    store(out, adds ? sums[row] + load(out) : sums[row]);
  }
}

}  // namespace

template <class Terms, class A>
void multiply_swapped(const Extents& size, const Operand<A>& left, const Operand<A>& right,
                      const AnyOperand& out, const A* bias, Buffer<A>& buffer) {
  note_route("swapped");
  // The columns that are transposed back at once: a whole number of strips and of vectors.
  constexpr int64_t kGroup = 48, kBytes = sizeof(A);
  const auto [rows, columns, depth] = size;
  const int64_t lanes = whole_vectors<A>(rows), panel_step = whole_vectors<A>(depth) * kPanel<A>;
  const int64_t panels = ceil_div(rows, kPanel<A>), out_bytes = stored_bytes(out.dtype);
  A* const packed = buffer.reserve(panels * panel_step + 2 * kGroup * lanes);
  const Rows<A> sums{packed + panels * panel_step, lanes}, finished{sums[kGroup], kGroup};
  // A narrow panel is packed tightly, so that it takes fewer cache lines.
  const int64_t depth_step = min(lanes, kPanel<A>);
  for (int64_t row = 0; row < rows; row += kPanel<A>) {
    transpose<A>({packed + row / kPanel<A> * panel_step, depth_step},
                 {left.from(row, 0).data, left.step}, min(kPanel<A>, rows - row), depth, left.end);
  }
  for (int64_t first = 0; first < columns; first += kGroup) {
    const int64_t count = min(kGroup, columns - first);
    for (int64_t i = 0; bias && i < count; ++i) std::fill_n(sums[i], lanes, bias[first + i]);
    for (int64_t i = 0, height; i < count; i += height) {
      const bool is_tall = lanes == kLanes<A> && count - i >= kTallRows;
      height = is_tall ? kTallRows : min<int64_t>(kTileRows, count - i);
      const int64_t column = first + i, coming = min(column + kTallRows, columns - 1);
      BlockPrefetcher ahead(reinterpret_cast<const char*>(right.from(0, coming).data),
                            min(height, columns - coming), depth * kBytes, right.step * kBytes,
                            panels * (depth / BlockPrefetcher::kDepth));
      for (int64_t d = 0; d < depth; d += kBlockDepth) {
        const Extents part{height, lanes, min(kBlockDepth, depth - d)};
        const A* const lines = right.from(d, column).data;
        const bool adds = d > 0 || bias;
        if (is_tall) {
          multiply_tall_tile<Terms>(part.depth, {lines, right.step}, packed + d * lanes, sums[i],
                                    adds, ahead);
        } else {
          multiply_tiles<A, Terms>(part, {lines, right.step, 1},
                                   {packed + d * depth_step, depth_step, panel_step},
                                   sums.from(i, 0), adds ? sums.from(i, 0) : Rows<A>{}, &ahead);
        }
      }
    }
    transpose<A>(finished, sums, count, rows, sums[kGroup]);
    for (int64_t row = 0; row < rows; ++row) {
      write_row(out.data + (row * out.step + first) * out_bytes, out.dtype, finished[row], count);
    }
  }
}

#define JO_INSTANTIATE(Terms, A)                                                              \
  template void multiply_swapped<Terms>(const Extents&, const Operand<A>&, const Operand<A>&, \
                                        const AnyOperand&, const A*, Buffer<A>&)
JO_INSTANTIATE(SingleTerms, float);
JO_INSTANTIATE(SingleTerms, double);
#if JO_VECTOR_BYTES == 64
JO_INSTANTIATE(PairedTerms, float);
#endif

}  // namespace jagged::cpu
