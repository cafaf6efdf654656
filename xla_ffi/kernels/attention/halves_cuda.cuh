// Attention in half types, for heads of up to 128 numbers. A block of four warps owns 64 queries or
// keys and passes over tiles of the others, and scores never leave its registers.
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

// These kernels number queries and keys in 32 bits.
inline bool suits_warps(const AttentionInputs& args) {
  return bytes_of(args.q.dtype) == 2 && greater(args.q.width, args.v.width) <= 128 &&
         greater(args.q.count * args.group, args.k.count) < INT32_MAX - 4 * kSide;
}

// Both are for valid offsets, and leave alone the rows that `clear_unused_rows` clears.
void attend_in_warps(Stream& stream, const Attention& args);
void differentiate_in_warps(Stream& stream, const AttentionBackward& args);

// Calls `body(T{}, width)` with the width of the tiles as a compile-time constant.
template <class Body>
void dispatch_halves(const AttentionInputs& args, const Body& body) {
  const auto with_width = [&](auto half) {
    if (greater(args.q.width, args.v.width) > 64)
      return body(half, std::integral_constant<int, 128>{});
    body(half, std::integral_constant<int, 64>{});
  };
  args.q.dtype == DType::kFloat16 ? with_width(Float16{}) : with_width(BFloat16{});
}

template <class Shared, class Args>
void launch_warps(Stream& stream, void (*kernel)(Args, AttentionGrid), const Args& args,
                  bool of_queries) {
  static_assert(sizeof(Shared) <= kMaxSharedBytes);
  const Schedule schedule{of_queries ? args.offsets : args.kv_offsets, kSide,
                          of_queries ? args.group : 1};
  const int64_t slots = schedule.slots(of_queries ? args.q.count : args.k.count);
  stream.launch(kernel, {slots * args.k.rows, kThreads, sizeof(Shared)}, args,
                AttentionGrid{schedule, 1});
}

// All of a segment's queries for the job's head of k, and all of its keys.
template <class T>
JO_DEVICE Window<HeadRows> all_queries(const AttentionJob& job, const Stack& array) {
  const Heads<T> heads = job.queries<T>(array);
  return window_of<T>(heads.first, heads.dtype, heads.rows, static_cast<int>(job.segment.queries()),
                      static_cast<int>(array.width));
}

template <class T>
JO_DEVICE Window<EvenRows> all_keys(const AttentionJob& job, const Stack& array) {
  return window_of<T>(array.address(job.segment.first_key, job.head), array.dtype,
                      EvenRows{array.step}, static_cast<int>(job.segment.keys),
                      static_cast<int>(array.width));
}

// Which keys the queries of a block see.
struct SeenKeys {
  int by_all, by_any, by_own[2];

  JO_DEVICE explicit SeenKeys(const AttentionJob& job) {
    const int64_t last = lesser(job.first + kSide, job.segment.queries()) - 1;
    const auto seen_by = [&](int query) {
      return static_cast<int>(job.segment.keys_seen_by(lesser(job.first + query, last)));
    };
    by_all = seen_by(0);
    by_any = seen_by(kSide - 1);
    JO_UNROLL
    for (int side = 0; side < 2; ++side) by_own[side] = seen_by(Scores<Float16>::row(2 * side));
  }
};

// Never fused with what follows, so that a score minus itself is 0 however large it is.
JO_DEVICE float scaled_score(float product, float scale) { return __fmul_rn(product, scale); }

JO_DEVICE float quick_sigmoid(float x) { return __fdividef(1, 1 + power_of_two(x * -kLog2E)); }

template <class Combine = Plus, class V>
JO_DEVICE V across_row(V own, Combine combine = {}) {
  return warp_reduce(own, combine, 4);
}

// The sign bit of each of two halves that is NaN or infinite.
template <class T>
JO_DEVICE uint32_t non_finite_signs(uint32_t pair) {
  constexpr uint32_t kExponents = std::is_same_v<T, Float16> ? 0x7c007c00 : 0x7f807f80;
  return ((pair & kExponents) + (0x80008000 - kExponents)) & 0x80008000;
}

// Looks at what the thread itself has copied, so it needs no barrier.
template <class Tile>
JO_DEVICE bool has_own_non_finite(Tile& tile) {
  using T = typename Tile::Element;
  uint32_t found = 0;
  tile.template for_own_packs<kThreads, false>([&](T* pack, int, int) {
    JO_UNROLL
    for (const uint32_t pair : load<8>(pack).pairs) found |= non_finite_signs<T>(pair);
  });
  return found != 0;
}

// A factor of 0 would not hide NaN or infinity in a masked line of `tile`. So this adds the terms
// of those numbers where `sees(side, line)`, and leaves 0 in their place. It is a barrier.
template <class T, int kWidth, class Sees>
JO_DEVICE void take_out_non_finite(WarpSums<T, kWidth>& sums, const Held<T>& factors,
                                   HalfTile<T, kWidth>& tile, const Sees& sees) {
  JO_NO_UNROLL
  for (int line = 0; line < kSide; ++line) {
    JO_UNROLL
    for (int side = 0; side < 2; ++side) {
      uint32_t pair = 0;
      JO_UNROLL
      for (int i = 0; i < kSide / 8; ++i) pair |= i == line / 8 ? factors.pairs[2 * i + side] : 0;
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
  tile.template for_own_packs<kThreads, false>([](T* pack, int, int) {
    JO_NO_UNROLL
    for (int j = 0; j < 8; ++j) {
      if (non_finite_signs<T>(pack[j].bits)) pack[j] = {};
    }
  });
  __syncthreads();
}

}  // namespace jagged::cuda
