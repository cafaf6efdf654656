// gather_dot on the CPU: a sampled dense-dense product (SDDMM). For a [V, D], b [S, D] and H heads,
//
//   out[e, h] = sum over the columns d of head h of a[source[e], d] * b[target[e], d]
//
// Slack edges get 0. Threads take equal ranges of edges: in CSR order if the edges are prepared and
// the heads are whole float32 vectors, and otherwise in the given order.
#include "kernels/edges/readers_cpu.h"

namespace jagged::cpu {
namespace {

// The two rows that each edge multiplies, and the result.
template <class Rows>
struct Pairs {
  using T = typename Rows::Element;
  using Row = decltype(std::declval<Rows>().at(0));
  Rows a, b;
  int64_t a_rows, b_rows, heads, width;  // `width` is the columns in one head.
  T* out;

  JO_HOST_DEVICE bool is_live(int64_t source, int64_t target) const {
    return is_within(source, a_rows) && is_within(target, b_rows);
  }

  template <bool kMayPassEnd, int kCount>
  JO_HOST_DEVICE auto products(Row left, Row right, int64_t column) const {
    return a.template read<kMayPassEnd, kCount>(left, column) *
           b.template read<kMayPassEnd, kCount>(right, column);
  }

  // Calls `take(left, right)` for each head of the edges begin:end. The pointers are null for
  // slack.
  template <class Take>
  JO_HOST_DEVICE void for_each_head(int64_t begin, int64_t end, const Take& take) const {
    const int64_t prefetched = min<int64_t>(a.width, 8 * kCacheLine / sizeof(T));
    for (int64_t edge = begin; edge < end; ++edge) {
      const int64_t source = a.order[edge], target = b.order[edge];
      if (!is_live(source, target) || width == 0) {
        for (int64_t head = 0; head < heads; ++head) take(nullptr, nullptr);
        continue;
      }
      if (a.width > 4) {
        a.prefetch(edge, 0, prefetched);
        b.prefetch(edge, 0, prefetched);
      }
      for (int64_t head = 0; head < heads; ++head) {
        take(a.at(source, head * width), b.at(target, head * width));
      }
    }
  }
};

// For rows of a single number.
template <class Rows, class T = typename Rows::Element>
void multiply_numbers(const Pairs<Rows> pairs, int64_t begin, int64_t end) {
  for (int64_t edge = begin; edge < end; ++edge) {
    const int64_t source = pairs.a.order[edge], target = pairs.b.order[edge];
    pairs.out[edge] = pairs.is_live(source, target)
                          ? narrow<T>(pairs.template products<false, 1>(pairs.a.at(source),
                                                                        pairs.b.at(target), 0))
                          : T{};
  }
}

// For heads of one column, and for heads too wide to be summed accurately in float32 lanes.
template <class Rows, class T = typename Rows::Element>
void dot_one_by_one(const Pairs<Rows> pairs, int64_t begin, int64_t end) {
  using Row = typename Pairs<Rows>::Row;
  T* to = pairs.out + begin * pairs.heads;
  pairs.for_each_head(begin, end, [&](Row left, Row right) JO_INLINE {
    const auto products = [&](int64_t at) JO_INLINE {
      return pairs.template products<true, kLanes<T>>(left, right, at);
    };
    *to++ = !left              ? T{}
            : pairs.width == 1 ? narrow<T>(pairs.template products<false, 1>(left, right, 0))
                               : narrow<T>(sum_columns<T>(pairs.width, products));
  });
}

// Accumulates `kCount` dot products in one vector each, and then reduces their lanes together,
// which takes fewer shuffles than reducing each alone.
template <int kCount, class Rows, class T = typename Rows::Element>
void dot_in_batches(const Pairs<Rows> shared_pairs, int64_t begin, int64_t end) {
  using V = Vec<T, kCount>;
  using Row = typename Pairs<Rows>::Row;
  const Pairs<Rows> pairs = shared_pairs;
  const int64_t last = (pairs.width - 1) / kCount * kCount;
  const auto is_inside = lane_numbers<T, kCount>() < static_cast<Accum<T>>(pairs.width - last);
  T* to = pairs.out + begin * pairs.heads;
  V held[kCount] = {};
  int count = 0;
  pairs.for_each_head(begin, end, [&](Row left, Row right) JO_INLINE {
    V sums{};
    if (left) {
      sums = pairs.template products<true, kCount>(left, right, last);
      sums = is_inside ? sums : V{};
      for (int64_t at = 0; kCount == kLanes<T> && at < last; at += kCount) {
        sums += pairs.template products<false, kCount>(left, right, at);
      }
    }
    held[count++] = sums;
    if (count < kCount) return;
    store(to, sums_of_lanes<T, kCount>(held));
    to += std::exchange(count, 0);
  });
  store_first(to, sums_of_lanes<T, kCount>(held), count);
}

bool suits_sorted(const GatherDot& args) {
  return args.edges.are_prepared() && args.a.dtype == DType::kFloat32 && !args.is_mixed() &&
         args.a.column_stride == 1 && args.b.column_stride == 1 && args.a.width > 0 &&
         args.a.width / args.out.width % kLanes<float> == 0;
}

// Reduces the lanes of several edges' sums together, as `dot_in_batches` does.
JO_HOST_DEVICE void dot_one_head(const RowReader<float> a, const RowReader<float> b, float* out,
                                 const auto& for_each, const auto& prefetch) {
  constexpr int kCount = kLanes<float>;
  Vec<float> held[kCount] = {};
  int64_t edges[kCount];
  int count = 0;
  const auto write = [&]() JO_INLINE {
    const Vec<float> sums = sums_of_lanes<float, kCount>(held);
    for (int i = 0; i < count; ++i) out[edges[i]] = sums[i];
    count = 0;
  };
  for_each(
      [&](int64_t source, int64_t target, int64_t edge) JO_INLINE {
        const float *left = a.at(source), *right = b.at(target);
        Vec<float> sums{};
#pragma GCC unroll 4
        for (int64_t at = 0; at < a.width; at += kCount) sums += load(left + at) * load(right + at);
        held[count] = sums, edges[count] = edge;
        if (++count == kCount) write();
      },
      prefetch);
  write();
}

// Visits the edges in CSR order, so that only the sources' rows are read at random.
void dot_sorted(Pool& pool, const GatherDot& args) {
  const Edges edges = group_edges(pool, args.edges);
  const RowReader<float> a(args.a, {}), b(args.b, {});
  const int64_t heads = args.out.width, prefetched = min(args.a.row_bytes(), 8 * kCacheLine);
  for_sorted_edges(pool, edges, args.out, 2 * args.a.row_bytes(), [&](const auto& for_each) {
    const auto prefetch = [=](int64_t source, int64_t) JO_INLINE {
      prefetch_element(a.data, source * a.stride, prefetched);
    };
    if (heads == 1 && a.width <= kMaxColumnsInLanes<float>) {
      return dot_one_head(a, b, args.out.as<float>(), for_each, prefetch);
    }
    for_each(
        [=, width = a.width / heads, out = args.out.as<float>()](int64_t source, int64_t target,
                                                                 int64_t edge) JO_INLINE {
          const float *left = a.at(source), *right = b.at(target);
          write_sums_of_heads(heads, width, out + edge * heads, [&](int64_t at) JO_INLINE {
            return load(left + at) * load(right + at);
          });
        },
        prefetch);
  });
}

}  // namespace

JO_CPU_KERNEL(gather_dot_v1) {
  const GatherDot args(call);
  if (suits_sorted(args)) return dot_sorted(pool, args);
  if (!args.edges.are_prepared()) validate_edges(pool, args.edges);
  if (args.out.width == 0) return;
  const int64_t width = args.a.width / args.out.width;
  const IndexedRows a(pool, args.a, args.edges.source.array),
      b(pool, args.b, args.edges.target.array);
  dispatch_reader<RowReader, WideningReader>(
      args.out.dtype, args.is_mixed(), [&]<class Rows>(std::type_identity<Rows>) {
        using T = typename Rows::Element;
        const Pairs<Rows> pairs{{a.table, a.rows}, {b.table, b.rows}, a.table.rows,
                                b.table.rows,      args.out.width,    width,
                                args.out.as<T>()};
        auto run = args.a.width == 1 ? &multiply_numbers<Rows, T> : &dot_one_by_one<Rows, T>;
        if (width > 1 && width <= kMaxColumnsInLanes<T>) {
          with_narrow_lanes<T, kVectorBytes>(
              width, [&]<int kCount>() { run = dot_in_batches<kCount, Rows>; });
        }
        parallel_for(pool, args.edges.count(), grain_for(2 * args.a.row_bytes() + 16),
                     [&](int64_t begin, int64_t end) { run(pairs, begin, end); });
      });
}

}  // namespace jagged::cpu
