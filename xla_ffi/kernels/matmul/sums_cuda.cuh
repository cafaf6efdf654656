// The accumulators of a block's product of shared tiles, sums += left @ right, held in its threads'
// registers. Half types use tensor cores. The others use true float32 or float64 arithmetic, never
// TF32.
//
// Both kinds have one interface. All threads of the block call `add(left, right, depth)`. The tiles
// must hold zeros from `depth` on, and either may be stored transposed. `sums[i]`, for `i` below
// `kCount`, is the thread's element at `row(i)` and `column(i)`.
#pragma once

#include "kernels/matmul/tiles_cuda.cuh"
#include "runtime/cuda/ptx.cuh"

namespace jagged::cuda {

// Threads form a 16 by 16 grid. Each reads its operands 16 bytes at a time, along whichever axis of
// the tile is contiguous.
template <class T, int kRows, int kColumns, bool kLeftTransposed, bool kRightTransposed>
class PlainSums {
  static constexpr int kSide = 16, kDown = kRows / kSide, kAcross = kColumns / kSide;
  static constexpr int kPack = kPackSize<T>;
  static_assert(kSide * kSide == kBlockThreads);

 public:
  static constexpr int kCount = kDown * kAcross;

  JO_DEVICE T& operator[](int i) { return sums_[i]; }
  JO_DEVICE int row(int i) const {
    return thread_line<kDown, kLeftTransposed>(threadIdx.x / kSide, i / kAcross);
  }
  JO_DEVICE int column(int i) const {
    return thread_line<kAcross, !kRightTransposed>(threadIdx.x % kSide, i % kAcross);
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
  // The tile's row or column that is this thread's `i`-th. If rows or columns are adjacent in
  // memory, a thread gets runs of them, so that it can load them as vectors.
  template <int kLines, bool kContiguous>
  static JO_DEVICE int thread_line(int thread, int i) {
    constexpr int kRun = kContiguous ? min(kLines, kPack) : 1;
    return (i / kRun * kSide + thread) * kRun + i % kRun;
  }

  template <int kLines, bool kContiguous, class From>
  static JO_DEVICE void read(T (&to)[kPack][kLines], const From& tile, int thread, int depth) {
    constexpr int kRun = kContiguous ? min(kLines, kPack) : kPack;
    JO_UNROLL
    for (int i = 0; i < kLines * kPack; i += kRun) {
      const int d = kContiguous ? i / kLines : 0, line = kContiguous ? i % kLines : i / kPack;
      const int at = thread_line<kLines, kContiguous>(thread, line);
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

// A warp multiplies fragments of 16 by 16, and each lane holds 8 of a fragment's sums. The two
// functions give the coordinates of a lane's sum `i`, where further fragments lie to the right.
inline constexpr int kFragmentSide = 16;

JO_DEVICE int fragment_row(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
JO_DEVICE int fragment_column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

// Loads a fragment of the left or right operand, for the sums that start at row or column `first`.
// In a tile that is `kByDepth`, the depth is the outer axis.
template <bool kLeft, bool kByDepth, class From>
JO_DEVICE void read_fragment(uint32_t (&to)[4], From& tile, int first, int depth) {
  const int lane = lane_index(), second = lane & 8, third = lane / 16 * 8;
  first += kLeft ? second : third;
  depth += kLeft ? third : second;
  load_matrices<kByDepth>(
      to, kByDepth ? tile.at(depth + lane % 8, first) : tile.at(first + lane % 8, depth));
}

template <class T>
JO_DEVICE void multiply_fragments(float* sums, const uint32_t* left, const uint32_t* right) {
  warp_multiply<T>(sums, left, right);
  warp_multiply<T>(sums + 4, left, right + 2);
}

// The block's eight warps form a 4 by 2 grid over the result.
template <class T, int kRows, int kColumns, bool kLeftTransposed, bool kRightTransposed>
class TensorSums {
  static constexpr int kSide = kFragmentSide, kEach = 8;
  static constexpr int kDown = kRows / 4 / kSide, kAcross = kColumns / 2 / kSide;
  static_assert(4 * 2 * kWarpSize == kBlockThreads);

 public:
  static constexpr int kCount = kDown * kAcross * kEach;

  JO_DEVICE float& operator[](int i) { return sums_[i]; }
  JO_DEVICE int row(int i) const { return first_row(i / kEach / kAcross) + fragment_row(i); }
  JO_DEVICE int column(int i) const {
    return first_column(i / kEach % kAcross) + fragment_column(i % kEach);
  }

  template <class Left, class Right>
  JO_DEVICE void add(const Left& left, const Right& right, int depth) {
    JO_NO_UNROLL
    for (int d = 0; d < depth; d += kSide) add_fragments(left, right, d);
  }

  // Adds the 16 terms from `depth` on.
  template <class Left, class Right>
  JO_DEVICE void add_fragments(Left& left, Right& right, int depth) {
    uint32_t a[kDown][4], b[4];
    JO_UNROLL
    for (int i = 0; i < kDown; ++i)
      read_fragment<true, kLeftTransposed>(a[i], left, first_row(i), depth);
    JO_UNROLL
    for (int j = 0; j < kAcross; ++j) {
      read_fragment<false, !kRightTransposed>(b, right, first_column(j), depth);
      JO_UNROLL
      for (int i = 0; i < kDown; ++i)
        multiply_fragments<T>(sums_ + (i * kAcross + j) * kEach, a[i], b);
    }
  }

 private:
  static JO_DEVICE int first_row(int i) { return (warp_index() / 2 * kDown + i) * kSide; }
  static JO_DEVICE int first_column(int j) { return (warp_index() % 2 * kAcross + j) * kSide; }

  float sums_[kCount] = {};
};

template <class T, int kRows, int kColumns, bool kLeftTransposed, bool kRightTransposed>
using Sums = std::conditional_t<kIsHalf<T>,
                                TensorSums<T, kRows, kColumns, kLeftTransposed, kRightTransposed>,
                                PlainSums<T, kRows, kColumns, kLeftTransposed, kRightTransposed>>;

// totals += left @ right, where the tiles' product is first summed by itself, as a `Block`. A long
// sum would otherwise add its terms one at a time to a much larger total, and lose precision.
template <class Block, class Totals, class Left, class Right>
JO_DEVICE void add_summed_product(Totals& totals, const Left& left, const Right& right, int depth) {
  Block sums;
  sums.add(left, right, depth);
  JO_UNROLL
  for (int i = 0; i < Block::kCount; ++i) totals[i] += sums[i];
}

// Writes `sums`, each multiplied by `factor(row)`, to a window whose dtype is not T.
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
