// out [n, M] = left [n, K] @ right [K, M] + bias [M], on one thread.
//
// The loops run over blocks of columns, then blocks of depth, then groups of rows. Each block of
// `right` is packed into panels once, which also widens half types, and the next block is
// prefetched meanwhile. The micro-kernel is in tiles_cpu.cc.
#include "kernels/matmul/gemm_cpu.h"

#include "kernels/matmul/few_rows_cpu.h"
#include "kernels/matmul/swapped_cpu.h"

namespace jagged::cpu {
namespace {

// The rows of the left operand that are packed at once: a whole number of strips and of cache
// lines.
constexpr int64_t kGroupRows = 96;

// Each block of depth is summed separately and then added. Up to this depth, that keeps a float32
// sum within 1e-4. Deeper products are split in two, recursively.
constexpr int64_t kLongestDepth = 256 * kBlockDepth;

// Packs a block of `right` into panels. `depth` counts elements, of which `Terms` may pack two into
// one lane.
template <class Terms, class T, class A>
__attribute__((noinline)) Right<A> pack_right(const Operand<T>& right, int64_t depth,
                                              int64_t columns, Buffer<A>& buffer) {
  if constexpr (Terms::kTermsPerLane == 2) {
    if (right.transposed)
      return pack_right<SingleTerms>(right.as_pairs(), ceil_div(depth, 2), columns, buffer);
  }
  // One row of padding keeps the panels from falling in the same cache sets.
  const int64_t panel_step =
      (whole_vectors<T>(ceil_div(depth, Terms::kTermsPerLane)) + 1) * kPanel<T>;
  A* packed = buffer.reserve(ceil_div(columns, kPanel<T>) * panel_step);
  if (right.transposed) {
    A* panel = packed;
    for (int64_t column = 0; column < columns; column += kPanel<T>, panel += panel_step) {
      transpose<T>({panel, kPanel<T>}, {right.from(0, column).data, right.step},
                   min(kPanel<T>, columns - column), depth, right.end);
    }
    return {packed, kPanel<T>, panel_step};
  }
  const Operand<T> source = right;
  for (int64_t d = 0; d < depth; d += Terms::kTermsPerLane) {
    const T* from = source.from(d, 0).data;
    for (int i = 0; i < Terms::kTermsPerLane; ++i) {
      prefetch_element(from, (4 + i) * source.step, columns * sizeof(T));
    }
    A* to = packed + d / Terms::kTermsPerLane * kPanel<T>;
    for (int64_t column = 0; column < columns; column += kPanel<T>, to += panel_step) {
#pragma GCC unroll 4
      for (int i = 0; i < kPanel<T>; i += kLanes<T>) {
        if (column + i >= columns) break;
        store(to + i, Terms::load_terms(from + column + i, source.step, d + 1 < depth, source.end));
      }
    }
  }
  return {packed, kPanel<T>, panel_step};
}

// Plans to prefetch a block of `right` with these extents during a product of the size `product`.
BlockPrefetcher prefetcher_for(const AnyOperand& right, int64_t depth, int64_t columns,
                               const Extents& product, int64_t panel) {
  const int64_t bytes = stored_bytes(right.dtype);
  const int64_t steps = product.rows / kTileRows * ceil_div(product.columns, panel) *
                        (product.depth / BlockPrefetcher::kDepth);
  return {right.data, right.transposed ? columns : depth,
          (right.transposed ? depth : columns) * bytes, right.step * bytes, max<int64_t>(steps, 1)};
}

// Calls `body` with `right` as an operand of T or, if T is float, of a half type.
template <class T, class Body>
JO_HOST_DEVICE decltype(auto) with_type(const AnyOperand& right, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (right.dtype == DType::kFloat16) return body(right.as<Float16>());
    if (right.dtype == DType::kBFloat16) return body(right.as<BFloat16>());
  }
  return body(right.as<T>());
}

}  // namespace

template <class T>
template <class Terms>
Left<Accum<T>> Gemm<T>::pack_left(const Operand<T>& left, int64_t rows, int64_t depth) {
  const int64_t terms = ceil_div(depth, Terms::kTermsPerLane);
  if constexpr (Terms::kTermsPerLane == 2) {
    if (!left.transposed && is_paired(left.data, left.step, depth)) {
      return Left<A>::cold(left.as_pairs().data, left.step / 2);
    }
    if (!left.transposed) {
      const Rows<A> packed{left_.reserve(rows * terms), terms};
      for (int64_t row = 0; row < rows; ++row) {
        packed[row][terms - 1] = 0;
        copy_bytes(packed[row], left.from(row, 0).data, depth * sizeof(T));
      }
      return {packed.data, packed.step, 1};
    }
  }
  if constexpr (!kIsHalf<T>) {
    if (!left.transposed) return Left<A>::cold(left.data, left.step);
    if (left.step * int64_t{sizeof(T)} <= kWidestInPlace) return {left.data, 1, left.step};
  }
  if (!left.transposed) {
    const Rows<A> packed{left_.reserve(rows * whole_vectors<T>(depth)), whole_vectors<T>(depth)};
    for (int64_t row = 0; row < rows; ++row) {
      widen_row(packed[row], left.from(row, 0).data, depth, left.end);
    }
    return {packed.data, packed.step, 1};
  }
  // Whole vectors are stored for a strip at each depth, and the next depth overwrites the excess.
  const int64_t strip_step = terms * kTileRows + kLanes<T>, strips = ceil_div(rows, kTileRows);
  A* packed = left_.reserve(strips * strip_step);
  for (int64_t d = 0; d < depth; d += Terms::kTermsPerLane) {
    const T* from = left.from(0, d).data;
    for (int i = 0; i < Terms::kTermsPerLane; ++i) {
      prefetch_element(from, (8 + i) * left.step, rows * sizeof(T));
    }
    for (int64_t strip = 0; strip < strips; ++strip) {
      A* to = packed + strip * strip_step + d / Terms::kTermsPerLane * kTileRows;
      for (int i = 0; i < kTileRows && strip * kTileRows + i < rows; i += kLanes<T>) {
        store(to + i,
              Terms::load_terms(from + strip * kTileRows + i, left.step, d + 1 < depth, left.end));
      }
    }
  }
  return {packed, 1, kTileRows, strip_step};
}

template <class T>
AnyOperand Gemm<T>::cast_right(const AnyOperand& right, int64_t depth, int64_t columns) {
  const int64_t lines = right.transposed ? columns : depth;
  const int64_t length = right.transposed ? depth : columns;
  const int64_t step = whole_vectors<T>(length) + kLanes<T>;
  T* cast = cast_.reserve(lines * step);
  const auto copy = [&]<class W>(W) {
    const W* from = right.as<W>().data;
    for (int64_t line = 0; line < lines; ++line, from += right.step) {
      prefetch_element<kIntoL2>(from, 8 * right.step, length * sizeof(W));
      cast_row(cast + line * step, from, length);
      // Clear the padding. It is multiplied too, and subnormal garbage there would be slow.
      set_bytes(cast + line * step + length, 0, (step - kLanes<T> - length) * sizeof(T));
    }
  };
  right.dtype == kStoredAs<T> ? copy(T{}) : dispatch_other<T>(right.dtype, copy);
  return AnyOperand::of(cast, step, right.transposed, lines * step);
}

template <class T>
const Accum<T>* Gemm<T>::widen_bias(const AnyOperand& bias, int64_t columns) {
  if (bias.data == nullptr) return nullptr;
  const AnyOperand cast = bias.dtype == kStoredAs<T> ? bias : cast_right(bias, 1, columns);
  const T* values = cast.as<T>().data;
  if constexpr (!kIsHalf<T>) {
    if (bias.dtype == kStoredAs<T>) return values;
  }
  A* wide = bias_.reserve(whole_vectors<T>(columns));
  widen_row(wide, values, columns, values + columns);
  return wide;
}

template <class T>
void Gemm<T>::multiply_split_depth(const Extents& size, const Operand<T>& left,
                                   const AnyOperand& right, const AnyOperand& out,
                                   const AnyOperand& bias) {
  const auto [rows, columns, depth] = size;
  const int64_t half = depth / 2;
  const Scratch<A> head(rows * columns), tail(rows * columns);
  multiply({rows, columns, half}, left, right, AnyOperand::of(head.data(), columns), bias);
  multiply({rows, columns, depth - half}, left.from(0, half), right.from(half, 0),
           AnyOperand::of(tail.data(), columns));
  for (int64_t i = 0; i < rows * columns; ++i) {
    write_stored(out.data, out.dtype, i / columns * out.step + i % columns, head[i] + tail[i]);
  }
}

template <class T>
bool Gemm<T>::swaps(const Extents& size, const Operand<T>& left, const AnyOperand& right,
                    const AnyOperand& out, const AnyOperand& bias) {
  if (left.transposed || !right.transposed || right.dtype != kStoredAs<T>) return false;
  if (size.rows <= few_rows(right) || size.depth > kLongestDepth) return false;
  if constexpr (!kIsHalf<T>) {
    if (!suits_swapping<A>(size)) return false;
    const A* wide = widen_bias(bias, size.columns);
    multiply_swapped<SingleTerms>(size, left, right.as<T>(), out, wide, left_);
    return true;
  } else if constexpr (kMayHavePairs && std::is_same_v<T, BFloat16>) {
    const Extents in_pairs{size.rows, size.columns, size.depth / 2};
    if (!has_pairs() || !suits_swapping<A>(in_pairs) ||
        !is_paired(left.data, left.step, size.depth) ||
        !is_paired(right.data, right.step, size.depth)) {
      return false;
    }
    const A* wide = widen_bias(bias, size.columns);
    multiply_swapped<PairedTerms>(in_pairs, left.as_pairs(), right.as<T>().as_pairs(), out, wide,
                                  left_);
    return true;
  }
  return false;
}

template <class T>
void Gemm<T>::multiply_wide(const Extents& size, const Operand<T>& left, const AnyOperand& right,
                            const AnyOperand& out, const AnyOperand& bias) {
  if (swaps(size, left, right, out, bias)) return;
  auto run = &Gemm::multiply_by_blocks<SingleTerms>;
  if constexpr (kMayHavePairs && std::is_same_v<T, BFloat16>) {
    if (has_pairs()) run = &Gemm::multiply_by_blocks<PairedTerms>;
  }
  for (int64_t column = 0; column < size.columns; column += kBlockColumns<T>) {
    const int64_t columns = min(kBlockColumns<T>, size.columns - column);
    (this->*run)({size.rows, columns, size.depth}, left, right.from(0, column), out.from(0, column),
                 bias.data ? bias.from(0, column) : bias, size.columns - column - columns);
  }
}

template <class T>
template <class Terms>
void Gemm<T>::multiply_by_blocks(const Extents& size, const Operand<T>& left,
                                 const AnyOperand& right, const AnyOperand& out,
                                 const AnyOperand& bias, int64_t more) {
  constexpr int64_t kDepth = kBlockDepth * Terms::kTermsPerLane;
  const auto [rows, columns, depth] = size;
  if (depth > kLongestDepth) return multiply_split_depth(size, left, right, out, bias);
  const int64_t out_bytes = stored_bytes(out.dtype);
  const Rows<char> out_rows{out.data, out.step * out_bytes};
  const Rows<const A> bias_rows{widen_bias(bias, columns), 0};
  if (depth == 0) {
    for (int64_t row = 0; row < rows; ++row) set_bytes(out_rows[row], 0, columns * out_bytes);
    for (int64_t i = 0; bias.data != nullptr && i < rows * columns; ++i) {
      write_stored(out_rows[i / columns], out.dtype, i % columns, bias_rows.data[i % columns]);
    }
    return;
  }
  // A result narrower than A is accumulated in A first. That needs room for one group of rows or,
  // if the depth takes several blocks, for all rows.
  const bool rounds = out.dtype != kStoredAs<A>, keeps_all = !rounds || depth > kDepth;
  Rows<A> all_sums{reinterpret_cast<A*>(out.data), out.step};
  if (rounds) {
    const int64_t step = whole_vectors<T>(columns);
    all_sums = {sums_.reserve((keeps_all ? rows : min(rows, kGroupRows)) * step), step};
  }
  const bool casts =
      (right.dtype != kStoredAs<T> && !std::is_same_v<T, float>) ||
      (Terms::kTermsPerLane == 2 && right.transposed && !is_paired(right.data, right.step, depth));
  const bool in_place = !casts && is_read_in_place<A>(right, depth, columns);
  const bool streams = rows <= few_rows(right) && !left.transposed && !in_place;
  for (int64_t d = 0, block; d < depth; d += block) {
    block = streams && !casts ? depth : min(kDepth, depth - d);
    const AnyOperand right_block =
        casts ? cast_right(right.from(d, 0), block, columns) : right.from(d, 0);
    Right<A> panels{right_block.as<A>().data, right_block.step};
    if (!in_place && !streams) {
      panels = with_type<T>(right_block, [&](const auto& typed) {
        return pack_right<Terms>(typed, block, size.columns, right_);
      });
    }
    const bool is_last = d + block == depth;
    const bool looks_ahead = !streams && (!is_last || (more > 0 && !in_place));
    BlockPrefetcher ahead, left_ahead;
    if (looks_ahead) {
      // The next block is prefetched during the last rows only, so that it does not evict the one
      // in use. A transposed `left` has new rows in each block too, and gets half of that time.
      const bool has_two = left.transposed && !is_last && rows <= 2 * kGroupRows;
      const int64_t coming = min(kDepth, is_last ? depth : depth - d - block);
      const Extents during{min(rows, (1 + has_two) * kGroupRows), columns,
                           block / Terms::kTermsPerLane / (1 + has_two)};
      ahead = prefetcher_for(is_last ? right.from(0, columns) : right.from(d + block, 0), coming,
                             is_last ? min(more, columns) : columns, during, kPanel<T>);
      if (has_two) {
        const auto lines = AnyOperand::of(const_cast<T*>(left.from(0, d + block).data), left.step);
        left_ahead = prefetcher_for(lines, coming, rows, during, kPanel<T>);
        ahead.next = &left_ahead;
      }
    }
    for (int64_t row = 0; row < rows; row += kGroupRows) {
      const Extents part{min(kGroupRows, rows - row), columns, block};
      const Left<A> strips = pack_left<Terms>(left.from(row, d), part.rows, block);
      const Rows<A> sums = all_sums.from(keeps_all ? row : 0, 0);
      const Rows<const A> start = d == 0 ? bias_rows : sums;
      if (streams) {
        with_type<T>(right_block, [&](const auto& typed) {
          multiply_few_rows<Terms>(part, {strips.data, strips.row_step}, typed, sums, start);
        });
      } else {
        const bool is_late = looks_ahead && row + 2 * kGroupRows > rows;
        multiply_tiles<A, Terms>({part.rows, columns, ceil_div(block, Terms::kTermsPerLane)},
                                 strips, panels, sums, start, is_late ? &ahead : nullptr);
      }
      if (!rounds || !is_last) continue;
      for (int64_t i = 0; i < part.rows; ++i) {
        write_row(out_rows[row + i], out.dtype, sums[i], columns);
      }
    }
  }
}

template class Gemm<Float16>;
template class Gemm<BFloat16>;
template class Gemm<float>;
template class Gemm<double>;

}  // namespace jagged::cpu
