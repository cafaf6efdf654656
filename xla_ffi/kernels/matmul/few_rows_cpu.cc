// out [n, M] = left [n, K] @ right [K, M] + start, for n <= `few_rows`, on one thread.
//
// `right` is streamed through once without packing. If it is row-major, the sums for a block of
// columns stay in L1. If it is column-major, squares of it are transposed in registers.
#include "kernels/matmul/few_rows_cpu.h"

#include <algorithm>

#include "runtime/routes.h"

namespace jagged::cpu {
namespace {

template <class A>
JO_HOST_DEVICE void finish_block(A* out, const A* start, Vec<A> sum, int64_t count) {
  store_first(out, start ? sum + load_before(start, start + count) : sum, count);
}

// Adds `kDepth` terms of `right` to `sums`, for each row of `left`. `size.depth` is the depth that
// remains.
template <int kDepth, class Terms, class W, class A>
JO_HOST_DEVICE void add_rows(const Extents& size, Rows<const A> left, const Operand<W>& right,
                             Vec<A> (*sums)[kBlockColumns<A> / kLanes<A>]) {
  constexpr int64_t kRowsAhead = 16;
  for (int64_t column = 0, v = 0; column < size.columns; column += kLanes<A>, ++v) {
    Vec<A> factors[kDepth];
#pragma GCC unroll 4
    for (int d = 0; d < kDepth; ++d) {
      const W* from = right.data + d * Terms::kTermsPerLane * right.step + column;
      for (int i = 0; i < Terms::kTermsPerLane; ++i) {
        prefetch_element<kIntoL2>(from, (kRowsAhead + i) * right.step, 1);
      }
      factors[d] = Terms::load_terms(from, right.step, kDepth > 1 || size.depth > 1, right.end);
    }
    for (int64_t row = 0; row < size.rows; ++row) {
      Vec<A> sum = sums[row][v];
#pragma GCC unroll 4
      for (int d = 0; d < kDepth; ++d)
        sum = Terms::add(sum, Terms::broadcast(left[row][d]), factors[d]);
      sums[row][v] = sum;
    }
  }
}

template <class Terms, class W, class A>
void multiply_by_rows(const Extents size, Rows<const A> left, const Operand<W> right, Rows<A> out,
                      Rows<const A> start) {
  const int64_t vectors = ceil_div(size.columns, kLanes<A>);
  for (int64_t d = 0; d < size.depth; start = out) {
    Vec<A> sums[kFewRows][kBlockColumns<A> / kLanes<A>];
    for (int64_t row = 0; row < size.rows; ++row) set_bytes(sums[row], 0, vectors * kVectorBytes);
    const int64_t stop = min(size.depth, d + kBlockDepth * Terms::kTermsPerLane);
    const auto add = [&]<int kDepth>() JO_INLINE {
      add_rows<kDepth, Terms>({size.rows, size.columns, stop - d},
                              left.from(0, d / Terms::kTermsPerLane), right.from(d, 0), sums);
      d += kDepth * Terms::kTermsPerLane;
    };
    while (d + 4 * Terms::kTermsPerLane <= stop) add.template operator()<4>();
    while (d < stop) add.template operator()<1>();
    for (int64_t row = 0; row < size.rows; ++row) {
      for (int64_t column = 0; column < size.columns; column += kLanes<A>) {
        finish_block(out[row] + column, start.data ? start[row] + column : nullptr,
                     sums[row][column / kLanes<A>], size.columns - column);
      }
    }
  }
}

// A sum is a chain of dependent additions. Those of pairs take so long that two vectors of columns
// have to take turns, or the chain and not memory would set the pace.
template <class Terms>
constexpr int64_t kVectorsAtOnce = Terms::kTermsPerLane;

// Computes that many vectors of columns from a column-major `right`, by transposing squares in
// registers.
template <class Terms, class W, class A>
void multiply_by_columns(const Extents size, Rows<const A> left, const Operand<W> right,
                         Rows<A> out, Rows<const A> start) {
  constexpr int kSide = kLanes<A>;
  const Rows<const W> lines{right.data, right.step};
  const int64_t vectors = ceil_div(size.columns, kSide);
  // Meanwhile, the next columns are prefetched in memory order.
  int64_t coming = kVectorsAtOnce<Terms> * kSide * right.step, along = 0;
  for (int64_t d = 0; d < size.depth; start = out) {
    Vec<A> sums[kVectorsAtOnce<Terms>][kFewRowsByColumns];
    for (int64_t v = 0; v < vectors; ++v) std::fill_n(sums[v], size.rows, Vec<A>{});
    for (const int64_t stop = min(size.depth, d + kBlockDepth); d < stop; d += kSide) {
      for (int64_t v = 0; v < vectors; ++v) {
        prefetch_element(right.data, coming + along, kSide * kSide * sizeof(W));
        if ((along += kSide * kSide) >= size.depth) {
          coming += along / size.depth * right.step, along %= size.depth;
        }
        Vec<A> square[kSide];
        load_transposed(square, lines.from(v * kSide, d), size.columns - v * kSide, right.end);
        for (int64_t row = 0; row < size.rows; ++row) {
          Vec<A> sum = sums[v][row];
#pragma GCC unroll 16
          for (int i = 0; i < kSide; ++i) {
            if (__builtin_expect(d + i >= stop, 0)) break;
            sum = Terms::add(sum, Terms::broadcast(left[row][d + i]), square[i]);
          }
          sums[v][row] = sum;
        }
      }
    }
    for (int64_t row = 0; row < size.rows; ++row) {
      for (int64_t column = 0; column < size.columns; column += kSide) {
        finish_block(out[row] + column, start.data ? start[row] + column : nullptr,
                     sums[column / kSide][row], size.columns - column);
      }
    }
  }
}

}  // namespace

template <class Terms, class W>
void multiply_few_rows(const Extents& size, Rows<const Accum<W>> left, const Operand<W>& right,
                       Rows<Accum<W>> out, Rows<const Accum<W>> start) {
  note_route("few rows");
  if (!right.transposed) return multiply_by_rows<Terms>(size, left, right, out, start);
  constexpr int64_t kColumns = kVectorsAtOnce<Terms> * kLanes<W>;
  for (int64_t column = 0; column < size.columns; column += kColumns) {
    const auto lines = [&] {
      if constexpr (Terms::kTermsPerLane == 2) {
        return right.from(0, column).as_pairs();
      } else {
        return right.from(0, column);
      }
    }();
    multiply_by_columns<Terms>({size.rows, min(size.columns - column, kColumns),
                                ceil_div(size.depth, Terms::kTermsPerLane)},
                               left, lines, out.from(0, column),
                               start.data ? start.from(0, column) : start);
  }
}

#define JO_INSTANTIATE(Terms, W)                                                                  \
  template void multiply_few_rows<Terms>(const Extents&, Rows<const Accum<W>>, const Operand<W>&, \
                                         Rows<Accum<W>>, Rows<const Accum<W>>)
JO_INSTANTIATE(SingleTerms, Float16);
JO_INSTANTIATE(SingleTerms, BFloat16);
JO_INSTANTIATE(SingleTerms, float);
JO_INSTANTIATE(SingleTerms, double);
#if JO_VECTOR_BYTES == 64
JO_INSTANTIATE(PairedTerms, BFloat16);
#endif

}  // namespace jagged::cpu
