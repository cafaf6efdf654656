// A block's product of tiles, held in its threads' registers: on tensor cores for the half types,
// and in exact float32 or float64 arithmetic for the others.
//
// Both kinds offer the same. `add(left, right, depth)` multiplies two tiles, which hold zeros from
// `depth` on, and each of which may be stored transposed. `sums[i]`, for `i` below `kCount`, is the
// thread's element at `row(i)` and `column(i)`. A whole block constructs one, and calls `add`.
#pragma once

#include <mma.h>

#include "kernels/matmul/tiles_cuda.cuh"

namespace jagged::cuda {

namespace wmma = nvcuda::wmma;

inline constexpr int kFragmentSide = 16;
using SumFragment =
    wmma::fragment<wmma::accumulator, kFragmentSide, kFragmentSide, kFragmentSide, float>;

// Where in a fragment a lane's elements lie. CUDA leaves that open, so each block asks, by loading
// a matrix of numbered elements. That writes over the start of the block's dynamic shared memory.
template <class T, bool = kIsHalf<T>>
struct FragmentLayout {
  JO_DEVICE void probe() {}
};

template <class T>
struct FragmentLayout<T, true> {
  int places[SumFragment::num_elements];

  JO_DEVICE void probe() {
    static_assert(kFragmentSide * kFragmentSide == kBlockThreads);
    float* numbered = dynamic_shared<float>();
    numbered[threadIdx.x] = static_cast<float>(threadIdx.x);
    __syncthreads();
    SumFragment fragment;
    wmma::load_matrix_sync(fragment, numbered, kFragmentSide, wmma::mem_row_major);
    JO_UNROLL
    for (int i = 0; i < SumFragment::num_elements; ++i) places[i] = static_cast<int>(fragment.x[i]);
    __syncthreads();
  }
};

// Threads form a square, and each reads its operands 16 bytes at a time, along whichever axis of
// the tile is contiguous.
template <class T, int kRows, int kColumns, bool kLeftTransposed, bool kRightTransposed>
class PlainSums {
  static constexpr int kSide = 16, kDown = kRows / kSide, kAcross = kColumns / kSide;
  static constexpr int kPack = kPackSize<T>;
  static_assert(kSide * kSide == kBlockThreads);

 public:
  static constexpr int kCount = kDown * kAcross;

  JO_DEVICE explicit PlainSums(const FragmentLayout<T>&) {}

  JO_DEVICE T& operator[](int i) { return sums_[i]; }
  JO_DEVICE int row(int i) const {
    return own<kDown, kLeftTransposed>(threadIdx.x / kSide, i / kAcross);
  }
  JO_DEVICE int column(int i) const {
    return own<kAcross, !kRightTransposed>(threadIdx.x % kSide, i % kAcross);
  }

  template <class Left, class Right>
  JO_DEVICE void add(const Left& left, const Right& right, int depth) {
    JO_NO_UNROLL
    for (int d = 0; d < depth; d += kPack) {
      T a[kPack][kDown], b[kPack][kAcross];
      read<kDown, kLeftTransposed>(a, left, threadIdx.x / kSide, d);
      read<kAcross, !kRightTransposed>(b, right, threadIdx.x % kSide, d);
      accumulate(a, b);
    }
  }

 private:
  // A thread's line number `i`. Lines that are neighbours in memory go to a thread in runs.
  template <int kLines, bool kContiguous>
  static JO_DEVICE int own(int thread, int i) {
    constexpr int kRun = kContiguous ? lesser(kLines, kPack) : 1;
    return (i / kRun * kSide + thread) * kRun + i % kRun;
  }

  template <int kLines, bool kContiguous, class From>
  static JO_DEVICE void read(T (&to)[kPack][kLines], const From& tile, int thread, int depth) {
    constexpr int kRun = kContiguous ? lesser(kLines, kPack) : kPack;
    JO_UNROLL
    for (int i = 0; i < kLines * kPack; i += kRun) {
      const int d = kContiguous ? i / kLines : 0, line = kContiguous ? i % kLines : i / kPack;
      const int at = own<kLines, kContiguous>(thread, line);
      const auto pack = load<kRun>(kContiguous ? tile[depth + d] + at : tile[at] + depth);
      JO_UNROLL
      for (int j = 0; j < kRun; ++j)
        to[kContiguous ? d : j][kContiguous ? line + j : line] = pack[j];
    }
  }

  JO_DEVICE void accumulate(const T (&a)[kPack][kDown], const T (&b)[kPack][kAcross]) {
    JO_UNROLL
    for (int d = 0; d < kPack; ++d) {
      JO_UNROLL
      for (int i = 0; i < kCount; ++i) sums_[i] += a[d][i / kAcross] * b[d][i % kAcross];
    }
  }

  T sums_[kCount] = {};
};

// Warps form a grid of four by two.
template <class T, int kRows, int kColumns, bool kLeftTransposed, bool kRightTransposed>
class TensorSums {
  static constexpr int kSide = kFragmentSide, kEach = SumFragment::num_elements;
  static constexpr int kDown = kRows / 4 / kSide, kAcross = kColumns / 2 / kSide;
  static_assert(4 * 2 * kWarpSize == kBlockThreads);

  using Half = std::conditional_t<std::is_same_v<T, Float16>, __half, __nv_bfloat16>;
  template <class Use, bool kTransposed>
  using Fragment =
      wmma::fragment<Use, kSide, kSide, kSide, Half,
                     std::conditional_t<kTransposed, wmma::col_major, wmma::row_major>>;

 public:
  static constexpr int kCount = kDown * kAcross * kEach;

  JO_DEVICE explicit TensorSums(const FragmentLayout<T>& layout) : layout_(layout) {
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) (*this)[i] = 0;
  }

  JO_DEVICE float& operator[](int i) { return sums_[i / kEach].x[i % kEach]; }
  JO_DEVICE int row(int i) const { return first_row(i / kEach / kAcross) + place(i) / kSide; }
  JO_DEVICE int column(int i) const { return first_column(i / kEach % kAcross) + place(i) % kSide; }

  template <class Left, class Right>
  JO_DEVICE void add(const Left& left, const Right& right, int depth) {
    JO_NO_UNROLL
    for (int d = 0; d < depth; d += kSide) {
      Fragment<wmma::matrix_a, kLeftTransposed> a[kDown];
      JO_UNROLL
      for (int i = 0; i < kDown; ++i) read<kLeftTransposed>(a[i], left, first_row(i), d);
      JO_UNROLL
      for (int j = 0; j < kAcross; ++j) {
        Fragment<wmma::matrix_b, kRightTransposed> b;
        read<kRightTransposed>(b, right, d, first_column(j));
        JO_UNROLL
        for (int i = 0; i < kDown; ++i) {
          wmma::mma_sync(sums_[i * kAcross + j], a[i], b, sums_[i * kAcross + j]);
        }
      }
    }
  }

 private:
  static JO_DEVICE int first_row(int i) { return (warp_index() / 2 * kDown + i) * kSide; }
  static JO_DEVICE int first_column(int j) { return (warp_index() % 2 * kAcross + j) * kSide; }
  JO_DEVICE unsigned place(int i) const { return layout_.places[i % kEach]; }

  template <bool kTransposed, class To, class From>
  static JO_DEVICE void read(To& fragment, const From& tile, int row, int column) {
    const T* corner = kTransposed ? tile[column] + row : tile[row] + column;
    wmma::load_matrix_sync(fragment, reinterpret_cast<const Half*>(corner), From::kStep);
  }

  const FragmentLayout<T>& layout_;
  SumFragment sums_[kDown * kAcross];
};

template <class T, int kRows, int kColumns, bool kLeftTransposed, bool kRightTransposed>
using Sums = std::conditional_t<kIsHalf<T>,
                                TensorSums<T, kRows, kColumns, kLeftTransposed, kRightTransposed>,
                                PlainSums<T, kRows, kColumns, kLeftTransposed, kRightTransposed>>;

// The totals, in float64, of a long sum's runs. They are seldom touched, and the loops that are not
// unrolled keep them out of registers.
template <class T, class Block>
class LongTotals {
 public:
  // Empties `sums` at the end of each run, and gives them the totals at the end of the last.
  JO_DEVICE void take(Block& sums, bool first, bool last) {
    JO_UNROLL
    for (int i = 0; i < Block::kCount; ++i) run_[i] = sums[i];
    JO_NO_UNROLL
    for (int i = 0; i < Block::kCount; ++i) {
      totals_[i] = (first ? 0 : totals_[i]) + run_[i];
      run_[i] = last ? static_cast<Accum<T>>(totals_[i]) : 0;
    }
    JO_UNROLL
    for (int i = 0; i < Block::kCount; ++i) sums[i] = run_[i];
  }

  // Multiplies each row by its factor.
  JO_DEVICE void scale(const Block& sums, const Accum<T>* factors) {
    JO_UNROLL
    for (int i = 0; i < Block::kCount; ++i) run_[i] = factors[sums.row(i)];
    JO_NO_UNROLL
    for (int i = 0; i < Block::kCount; ++i) totals_[i] *= run_[i];
  }

 private:
  Accum<T> run_[Block::kCount];
  double totals_[Block::kCount];
};

// Writes `sums`, each times `factor(row)`, to a window whose dtype is not T.
template <class T, class RowAt, class Block, class Factor>
JO_DEVICE void write_cast(const Window<RowAt>& to, Block& sums, const Factor& factor) {
  JO_UNROLL
  for (int i = 0; i < Block::kCount; ++i) {
    const int row = sums.row(i), column = sums.column(i);
    if (row >= to.rows || column >= to.columns) continue;
    const Accum<T> value = sums[i] * factor(row);
    dispatch_other<T>(to.dtype,
                      [&]<class W>(W) { to.template row<W>(row)[column] = cast_float<W>(value); });
  }
}

}  // namespace jagged::cuda
