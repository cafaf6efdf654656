// Products of halves by a group of four warps, each of which holds 16 of the result's 64 rows.
// Hopper runs them as `wgmma`, and other GPUs as `mma.sync`, with the same layout in registers.
//
// An operand is "by depth" if its lines run along the result's axis, one for each term of the sums.
#pragma once

#include "kernels/matmul/swizzled_cuda.cuh"

namespace jagged::cuda {

inline constexpr int kGroupRows = 64, kGroupThreads = 128;

// Reads the 16 by 16 corner at (`line`, `depth`) of a left or a right operand. `at(i, j)` is the
// address of element j in the tile's line i.
template <bool kLeft, bool kByDepth, class At>
JO_DEVICE void read_fragment(uint32_t (&to)[4], const At& at, int line, int depth) {
  const int lane = lane_index(), second = lane & 8, third = lane / 16 * 8;
  line += kLeft ? second : third;
  depth += kLeft ? third : second;
  load_matrices<kByDepth>(to, kByDepth ? at(depth + lane % 8, line) : at(line + lane % 8, depth));
}

// A left operand of 64 terms in registers, laid out as the sums that it was rounded from.
template <class T>
struct Held {
  uint32_t registers[16];

  JO_DEVICE void set(int i, float first, float second) {
    registers[i / 2] = narrow_pair<T>(first, second);
  }
  JO_DEVICE float operator[](int i) const { return bit_cast<Pack<T, 2>>(registers[i / 2])[i % 2]; }
};

// Products run between `start_products` and `finish_products`, which are given all their registers.
template <class T, int kColumns>
struct GroupSums {
  static constexpr int kCount = kColumns / 2;

  float registers[kCount] = {};

  JO_DEVICE float& operator[](int i) { return registers[i]; }
  // A thread has two rows, its upper (0) and its lower (1). Rows are numbered across the block.
  static JO_DEVICE int side(int i) { return i / 2 % 2; }
  static JO_DEVICE int row(int i) { return warp_index() * 16 + lane_index() / 4 + side(i) * 8; }
  static JO_DEVICE int column(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

  // Adds left * right to the sums, or unless `kAdds` sets them to it.
  template <bool kLeftByDepth, bool kRightByDepth, bool kAdds = true, class Left, class Right>
  JO_DEVICE void multiply(Left& left, Right& right) {
    constexpr int kDepth = kLeftByDepth ? Left::kLines : Left::kColumns;
#ifdef JO_WARPGROUP_MMA
    const uint64_t a = describe<kLeftByDepth>(left, threadIdx.x / kGroupThreads * kGroupRows);
    const uint64_t b = describe<kRightByDepth>(right, 0);
    group_multiply<T, kLeftByDepth, kRightByDepth, kAdds>(registers, a, b);
    JO_UNROLL
    for (int d = 16; d < kDepth; d += 16) {
      group_multiply<T, kLeftByDepth, kRightByDepth, true>(
          registers, deeper<kLeftByDepth, Left>(a, d), deeper<kRightByDepth, Right>(b, d));
    }
    commit_to_group();
#else
    if (!kAdds) *this = {};
    JO_UNROLL
    for (int d = 0; d < kDepth; d += 16) {
      uint32_t a[4];
      const auto at = [&](int i, int j) { return left.at(i, j); };
      read_fragment<true, kLeftByDepth>(a, at, warp_index() * 16, d);
      add_terms<kRightByDepth>(a, right, d);
    }
#endif
  }

  // Adds left * right, where `right` is by depth.
  template <class Right>
  JO_DEVICE void multiply(const Held<T>& left, Right& right) {
    JO_UNROLL
    for (int d = 0; d < Right::kLines; d += 16) {
#ifdef JO_WARPGROUP_MMA
      group_multiply<T, true>(registers, left.registers + d / 4,
                              deeper<true, Right>(describe<true>(right, 0), d));
      if (d + 16 == Right::kLines) commit_to_group();
#else
      add_terms<true>(left.registers + d / 4, right, d);
#endif
    }
  }

  // Rounds the sums, and writes them from line `first` of the window on, by way of `tile`. It is a
  // barrier, before which the tile may be in use.
  template <class RowAt, class Tile>
  JO_DEVICE void write(const Window<RowAt> to, int first, Tile& tile) {
    __syncthreads();
    if (to.dtype != kStoredAs<T>) {
      return dispatch_other<T>(to.dtype, [&]<class W>(W) { write_as<W>(to, first); });
    }
    JO_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      *reinterpret_cast<uint32_t*>(tile.at(row(i), column(i))) =
          narrow_pair<T>(registers[i], registers[i + 1]);
    }
    __syncthreads();
    tile.template write<Tile::kLines / kGroupRows * kGroupThreads>(to, first);
  }

 private:
  template <class W, class RowAt>
  JO_DEVICE void write_as(const Window<RowAt>& to, int first) {
    W* const rows[] = {to.template row<W>(first + row(0)), to.template row<W>(first + row(2))};
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (first + row(i) < to.rows && column(i) < to.columns) {
        rows[side(i)][column(i)] = cast_float<W>(registers[i]);
      }
    }
  }

#ifdef JO_WARPGROUP_MMA
  // In units of 16 bytes: the address, the distance between panels, and that between eight lines.
  template <bool kByDepth, class Tile>
  static JO_DEVICE uint64_t describe(Tile& tile, int first) {
    const uint32_t start = shared_address(&tile) / 16 + first * (kByDepth ? Tile::kLines / 8 : 8);
    constexpr uint64_t kSwizzle = uint64_t{1} << 62, kEightLines = uint64_t{64} << 32;
    return kSwizzle | kEightLines | ((Tile::kLines * 8 << 16) + start % (1 << 14));
  }

  template <bool kByDepth, class Tile>
  static JO_DEVICE uint64_t deeper(uint64_t described, int depth) {
    const uint32_t step = kByDepth ? depth * 8 : depth / 64 * Tile::kLines * 8 + depth % 64 / 8;
    return (described & ~uint64_t{UINT32_MAX}) | (static_cast<uint32_t>(described) + step);
  }
#else
  template <bool kByDepth, class Right>
  JO_DEVICE void add_terms(const uint32_t* a, Right& right, int depth) {
    JO_UNROLL
    for (int first = 0; first < kColumns; first += 16) {
      uint32_t b[4];
      read_fragment<false, kByDepth>(b, [&](int i, int j) { return right.at(i, j); }, first, depth);
      warp_multiply<T>(registers + first / 2, a, b);
      warp_multiply<T>(registers + first / 2 + 4, a, b + 2);
    }
  }
#endif
};

#ifdef JO_WARPGROUP_MMA
template <class Holder>
JO_DEVICE void pin_all(Holder& holder) {
  JO_UNROLL
  for (auto& x : holder.registers) pin(x);
}

template <class... Holders>
JO_DEVICE void start_products(Holders&... holders) {
  (pin_all(holders), ...);
  fence_registers_for_group();
}

template <class... Holders>
JO_DEVICE void finish_products(Holders&... holders) {
  wait_for_group();
  (pin_all(holders), ...);
}
#else
template <class... Holders>
JO_DEVICE void start_products(Holders&...) {}
template <class... Holders>
JO_DEVICE void finish_products(Holders&...) {}
#endif

}  // namespace jagged::cuda
