// What the half-precision attention kernels share. They serve heads of up to 128 columns with any
// options.
//
// A block of four warps holds 64 lines of one side, queries or keys, and loops over tiles of the
// other side. Scores never leave its registers.
#pragma once

#include "kernels/attention/tiles_cuda.cuh"
#include "kernels/attention/warp_sums_cuda.cuh"

namespace jagged::cuda {

inline constexpr int kSide = 64, kThreads = kSide / kFragmentSide * kWarpSize;
inline constexpr float kLog2E = 1.4426950408889634f;

template <class T, int kWidth>
using HalfTile = Swizzled<T, kSide, kWidth>;
template <class T>
using Scores = WarpSums<T, kSide>;

// These kernels index queries and keys in 32 bits.
inline bool suits_half_kernels(const AttentionInputs& args) {
  return bytes_of(args.q.dtype) == 2 && max(args.q.width, args.v.width) <= 128 &&
         max(args.q.count * args.group, args.k.count) < INT32_MAX - 4 * kSide;
}

// Both need valid offsets, and do not write the rows that `clear_unused_rows` clears.
void launch_half_forward(Stream& stream, const Attention& args, const AttentionPass& pass);
void launch_half_backward(Stream& stream, const AttentionBackward& args,
                          const AttentionPass& by_queries, const AttentionPass& by_keys);

// A kernel's template arguments. Score modifiers need many registers, so plain attention is
// compiled without them.
template <class T, int kWidth, bool kModified>
struct HalfForm {};

// Calls `body(HalfForm<...>{})`.
template <class Body>
void dispatch_halves(const AttentionInputs& args, const Body& body) {
  const auto with_type = [&]<class T>(T) {
    const bool is_wide = max(args.q.width, args.v.width) > 64;
    if (args.modifiers.has_any()) {
      return is_wide ? body(HalfForm<T, 128, true>{}) : body(HalfForm<T, 64, true>{});
    }
    is_wide ? body(HalfForm<T, 128, false>{}) : body(HalfForm<T, 64, false>{});
  };
  args.q.dtype == DType::kFloat16 ? with_type(Float16{}) : with_type(BFloat16{});
}

// Where one KV head's lines lie, for the modifiers. It is kept in shared memory to save registers.
struct HeadLines {
  int64_t first_row, first_key;
  int queries, keys, first_position, first_head;
  unsigned group;

  static JO_DEVICE HeadLines of(const AttentionJob& job) {
    const AttentionSegment& segment = job.segment;
    return {segment.first_row,
            segment.first_key,
            static_cast<int>(segment.queries()),
            static_cast<int>(segment.keys),
            static_cast<int>(segment.position_of_row(0)),
            static_cast<int>(job.head * segment.group),
            static_cast<unsigned>(segment.group)};
  }

  JO_DEVICE QueryInfo query(const ScoreModifiers& modifiers, unsigned number) const {
    const unsigned row = group == 1 ? number : number / group;
    return modifiers.of_query(first_head + static_cast<int>(number - row * group), first_row + row,
                              first_position + static_cast<int>(row));
  }
};

// Windows on all of a segment's queries for the job's KV head, and on all of its keys.
template <class T>
JO_DEVICE Window<HeadRows> all_queries(const AttentionJob& job, const Heads<T>& heads) {
  return window_of<T>(heads.first, heads.dtype, heads.rows, static_cast<int>(job.segment.queries()),
                      static_cast<int>(heads.width));
}

template <class T>
JO_DEVICE Window<HeadRows> all_queries(const AttentionJob& job, const Stack& array) {
  return all_queries(job, job.queries<T>(array));
}

template <class T>
JO_DEVICE Window<EvenRows> all_keys(const AttentionJob& job, const Stack& array) {
  return window_of<T>(array.address(job.segment.first_key, job.head), array.dtype,
                      EvenRows{array.step}, static_cast<int>(job.segment.keys),
                      static_cast<int>(array.width));
}

// The lines that a block holds, which are queries or keys, and the lines of the other side that the
// mask pairs them with.
template <bool kOfQueries>
struct BlockLines {
  const AttentionSegment& segment;
  Interval lines;

  JO_DEVICE explicit BlockLines(const AttentionJob& job)
      : segment(job.segment),
        lines{job.first, min(job.first + kSide, kOfQueries ? segment.queries() : segment.keys)} {}

  JO_DEVICE int count() const { return static_cast<int>(lines.size()); }
  JO_DEVICE Intervals paired_with_any(Interval some) const {
    return kOfQueries ? segment.keys_seen_by_any(some) : segment.queries_that_see_any(some);
  }
  JO_DEVICE Interval paired_with_all() const {
    return kOfQueries ? segment.keys_seen_by_all(lines) : segment.queries_that_see_all(lines);
  }
};

// The block's loop over the other side's tiles. It is kept in shared memory to save registers.
struct TileLoop {
  TileRange<int, kSide> tiles;
  int first_whole, last_whole;  // Tiles that begin in this range need no masking.

  template <bool kOfQueries>
  static JO_DEVICE TileLoop of(const BlockLines<kOfQueries>& block_lines, Part part = {}) {
    const Interval by_all = block_lines.paired_with_all();
    return {TileRange<int, kSide>::over(block_lines.paired_with_any(block_lines.lines), part),
            static_cast<int>(by_all.begin), static_cast<int>(by_all.end - kSide)};
  }

  JO_DEVICE bool is_masked(int first) const { return first < first_whole || first > last_whole; }
};

// The mask for the two lines whose scores a thread holds. Four threads share those lines, and each
// line sees two intervals, so each of the four stores one interval.
class ThreadMask {
 public:
  struct Bits {
    uint64_t upper, lower;

    JO_DEVICE bool operator()(int side, int line) const {
      return (side ? lower : upper) >> line & 1;
    }
  };

  template <bool kOfQueries>
  JO_DEVICE explicit ThreadMask(const BlockLines<kOfQueries>& block_lines) {
    const int64_t line = block_lines.lines.begin + Scores<Float16>::row(lane_index() & 2);
    if (line >= block_lines.lines.end) return;
    const Intervals met = block_lines.paired_with_any({line, line + 1});
    begin_ = static_cast<int>(lane_index() % 2 ? met.second.begin : met.first.begin);
    end_ = static_cast<int>(lane_index() % 2 ? met.second.end : met.first.end);
  }

  // A bit for each unmasked line of the tile that starts at `first`. The whole warp must call this.
  JO_DEVICE Bits of_tile(int first) const {
    uint64_t bits = lines_between(begin_, end_, first);
    bits |= __shfl_xor_sync(kWholeWarp, bits, 1);
    return {__shfl_sync(kWholeWarp, bits, 0, 4), __shfl_sync(kWholeWarp, bits, 2, 4)};
  }

  // Calls `hide(i)` for each of the thread's scores that is masked.
  template <class Hide>
  JO_DEVICE void mask(int first, const Hide& hide) const {
    const Bits all = of_tile(first);
    const Bits shifted{all.upper >> fragment_column(0), all.lower >> fragment_column(0)};
    JO_UNROLL
    for (int i = 0; i < Scores<Float16>::kCount; ++i) {
      if (!shifted(Scores<Float16>::side(i), i / 4 * 8 + i % 2)) hide(i);
    }
  }

 private:
  int begin_ = 0, end_ = 0;
};

// This product is never fused into an FMA, so that a score minus itself is exactly 0, however large
// it is.
JO_DEVICE float scaled_score(float product, float scale) { return __fmul_rn(product, scale); }

JO_DEVICE float quick_sigmoid(float x) { return __fdividef(1, 1 + power_of_two(x * -kLog2E)); }

template <class Combine = Plus, class V>
JO_DEVICE V across_row(V value, Combine combine = {}) {
  return warp_reduce(value, combine, 4);
}

// Sets the sign bit of each half of `pair` that is NaN or infinite, and clears all other bits.
template <class T>
JO_DEVICE uint32_t non_finite_signs(uint32_t pair) {
  constexpr uint32_t kExponents = std::is_same_v<T, Float16> ? 0x7c007c00 : 0x7f807f80;
  return ((pair & kExponents) + (0x80008000 - kExponents)) & 0x80008000;
}

// Looks only at the packs that this thread copied, so it needs no barrier.
template <class Tile>
JO_DEVICE bool thread_copied_non_finite(Tile& tile) {
  using T = typename Tile::Element;
  uint32_t found = 0;
  tile.template for_thread_packs<kThreads, false>([&](T* pack, int, int) {
    JO_UNROLL
    for (const uint32_t pair : load<8>(pack).pairs) found |= non_finite_signs<T>(pair);
  });
  return found != 0;
}

// A masked line of `tile` gets the factor 0, but 0 times NaN or infinity is NaN. So this adds the
// terms of the tile's non-finite numbers separately, only where `sees(side, line)`, and then
// replaces those numbers by 0. It is a barrier.
template <class T, int kWidth>
JO_DEVICE void take_out_non_finite(WarpSums<T, kWidth>& sums, const RegisterOperand<T>& factors,
                                   HalfTile<T, kWidth>& tile, const ThreadMask::Bits& sees) {
  JO_NO_UNROLL
  for (int line = 0; line < kSide; ++line) {
    JO_UNROLL
    for (int side = 0; side < 2; ++side) {
      // Selected by arithmetic, because nvcc would turn a conditional into an array index and move
      // the factors to the stack.
      uint32_t pair = 0;
      JO_UNROLL
      for (int i = 0; i < kSide / 8; ++i)
        pair |= factors.pairs[2 * i + side] * (1u << line / 8 >> i & 1);
      pair = __shfl_sync(kWholeWarp, pair, line % 8 / 2, 4);
      const float factor = widen(T{static_cast<uint16_t>(pair >> line % 2 * 16)});
      if (!sees(side, line)) continue;
      JO_UNROLL
      for (int j = 0; j < kWidth / 4; ++j) {
        const int i = j / 2 * 4 + 2 * side + j % 2;
        const T number = *tile.at(line, sums.column(i));
        if (non_finite_signs<T>(number.bits)) sums[i] += factor * widen(number);
      }
    }
  }
  __syncthreads();
  tile.template for_thread_packs<kThreads, false>([](T* pack, int, int) {
    JO_NO_UNROLL
    for (int j = 0; j < 8; ++j) {
      if (non_finite_signs<T>(pack[j].bits)) pack[j] = {};
    }
  });
  __syncthreads();
}

}  // namespace jagged::cuda
