#include "kernels/edges/edges_cpu.h"

namespace jagged::cpu {
namespace {

// Lane `i` of the result is the sum of the lanes of `vectors[i]`. That takes one shuffle for each
// vector, where adding up each alone takes several.
template <class T, int kCount, int kDistance = kCount / 2>
JO_SHARED Vec<T, kCount> sums_of_lanes(Vec<T, kCount>* vectors) {
  if constexpr (kDistance == 0) {
    return vectors[0];
  } else {
    const auto numbers = lane_numbers<T, kCount>();
    const auto is_upper = numbers > swap_lanes<kDistance>(numbers);
#pragma GCC unroll 8
    for (int i = 0; i < kDistance; ++i) {
      const auto lower = vectors[i], upper = vectors[i + kDistance];
      vectors[i] = (is_upper ? upper : lower) + swap_lanes<kDistance>(is_upper ? lower : upper);
    }
    return sums_of_lanes<T, kCount, kDistance / 2>(vectors);
  }
}

// Calls `take(left, right)` with each head of the edges begin:end, and with nulls for slack.
template <class T, class Take>
JO_SHARED void for_each_head(const GatherDot args, int64_t begin, int64_t end, const Take& take) {
  const Index sources = args.edges.source.array, targets = args.edges.target.array;
  const RowReader<T> a(args.a, sources), b(args.b, targets);
  const int64_t heads = args.out.width, width = a.width / heads;
  const int64_t prefetched = lesser<int64_t>(a.width, 8 * kCacheLine / sizeof(T));
  for (int64_t edge = begin; edge < end; ++edge) {
    const int64_t source = sources[edge], target = targets[edge];
    if (!is_within(source, args.a.rows) || !is_within(target, args.b.rows) || width == 0) {
      for (int64_t head = 0; head < heads; ++head) take(nullptr, nullptr);
      continue;
    }
    if (a.width > 4) {
      a.prefetch(edge, 0, prefetched);
      b.prefetch(edge, 0, prefetched);
    }
    const T *left = a.data + source * a.width, *right = b.data + target * a.width;
    for (int64_t head = 0; head < heads; ++head) take(left + head * width, right + head * width);
  }
}

// Rows of one number.
template <class T>
void multiply_numbers(const GatherDot& args, int64_t begin, int64_t end) {
  const Index sources = args.edges.source.array, targets = args.edges.target.array;
  const Matrix a = args.a, b = args.b;
  T* const out = args.out.as<T>();
  for (int64_t edge = begin; edge < end; ++edge) {
    const int64_t source = sources[edge], target = targets[edge];
    const bool is_live = is_within(source, a.rows) && is_within(target, b.rows);
    out[edge] = is_live ? narrow<T>(widen(a.as<T>()[source]) * widen(b.as<T>()[target])) : T{};
  }
}

// Heads of one column, or of more than float32 lanes add up accurately.
template <class T>
void dot_one_by_one(const GatherDot& args, int64_t begin, int64_t end) {
  const RowReader<T> a(args.a, {}), b(args.b, {});
  const int64_t width = a.width / args.out.width;
  T* to = args.out.as<T>() + begin * args.out.width;
  for_each_head<T>(args, begin, end, [&](const T* left, const T* right) JO_INLINE {
    const auto products = [&](int64_t at)
                              JO_INLINE { return a.read(left, at) * b.read(right, at); };
    *to++ = !left        ? T{}
            : width == 1 ? narrow<T>(widen(*left) * widen(*right))
                         : narrow<T>(sum_columns<T>(width, products));
  });
}

template <class T, int kCount>
void dot_in_batches(const GatherDot& args, int64_t begin, int64_t end) {
  using V = Vec<T, kCount>;
  const T *a_end = RowReader<T>(args.a, {}).end, *b_end = RowReader<T>(args.b, {}).end;
  const int64_t width = args.a.width / args.out.width, last = (width - 1) / kCount * kCount;
  const auto is_inside = lane_numbers<T, kCount>() < static_cast<Accum<T>>(width - last);
  T* to = args.out.as<T>() + begin * args.out.width;
  V held[kCount] = {};
  int count = 0;
  for_each_head<T>(args, begin, end, [&](const T* left, const T* right) JO_INLINE {
    V sums{};
    if (left) {
      sums = load_before<kCount>(left + last, a_end) * load_before<kCount>(right + last, b_end);
      sums = is_inside ? sums : V{};
      for (int64_t at = 0; kCount == kLanes<T> && at < last; at += kCount) {
        sums += load<kCount>(left + at) * load<kCount>(right + at);
      }
    }
    held[count++] = sums;
    if (count < kCount) return;
    store(to, sums_of_lanes<T, kCount>(held));
    to += std::exchange(count, 0);
  });
  store_first(to, sums_of_lanes<T, kCount>(held), count);
}

}  // namespace

JO_CPU_KERNEL(gather_dot_v1) {
  const GatherDot args(call);
  validate_edges(pool, args.edges);
  if (args.out.width == 0) return;
  const int64_t width = args.a.width / args.out.width;
  dispatch_float(args.a.dtype, [&]<class T>(T) {
    auto run = args.a.width == 1 ? multiply_numbers<T> : dot_one_by_one<T>;
    if (width > 1 && width <= kMostColumnsInLanes<T>) {
      with_narrow_lanes<T, kVectorBytes>(width,
                                         [&]<int kCount>() { run = dot_in_batches<T, kCount>; });
    }
    parallel_for(pool, args.edges.count(), grain_for(2 * args.a.row_bytes() + 16),
                 [&](int64_t begin, int64_t end) { run(args, begin, end); });
  });
}

}  // namespace jagged::cpu
