#include "kernels/edges/edges_cpu.h"
#include "kernels/segment/reduce_cpu.h"

namespace jagged::cpu {
namespace {

template <class T, class R>
struct WeightedReduction {
  using State = R;
  WeightedReader<T> reader;
  Statistic statistic;
  Columns<T> columns = reader.head_columns();

  int64_t vectors() const { return reader.heads() * columns.vectors(); }

  JO_SHARED void fold(int64_t begin, int64_t end, State* states) const {
    fold_heads(reader, columns, begin, end, states);
  }

  JO_SHARED void finish(int64_t segment, int64_t count, const State* states) const {
    T* to = statistic.out.as<T>() + segment * statistic.out.width;
    for (int64_t head = 0; head < reader.heads(); ++head) {
      write_statistic(statistic, columns, to + head * columns.width, count,
                      states + head * columns.vectors());
    }
  }
};

std::unique_ptr<Pass> weighted_pass(const GatherReduce& args, const Edges& edges) {
  return args.statistic.dispatch_plain([&]<class T, class R>(T, R) -> std::unique_ptr<Pass> {
    if constexpr (std::is_same_v<R, Reducer<Prod>>) {
      return nullptr;  // The signature refuses it.
    } else {
      using Body = WeightedReduction<T, typename R::template Of<Vec<T>>>;
      return fold_pass(edges.grouping, Body{{args.table, args.weights, edges}, args.statistic});
    }
  });
}

template <class T>
void dot_edges(const GatherDot args, int64_t begin, int64_t end) {
  const Keys &source = args.edges.source, &target = args.edges.target;
  const RowReader<T> a(args.a, source.array), b(args.b, target.array);
  const int64_t heads = args.out.width, width = a.width / heads;
  const int64_t prefetched = lesser<int64_t>(a.width, 8 * kCacheLine / sizeof(T));
  for (int64_t edge = begin; edge < end; ++edge) {
    T* to = args.out.as<T>() + edge * heads;
    if (!is_within(source.array[edge], source.segments) ||
        !is_within(target.array[edge], target.segments)) {
      std::fill_n(to, heads, T{});
      continue;
    }
    const T *left = a.row(edge), *right = b.row(edge);
    if (a.width == 1) {
      *to = narrow<T>(widen(*left) * widen(*right));
      continue;
    }
    a.prefetch(edge, 0, prefetched);
    b.prefetch(edge, 0, prefetched);
    for (int64_t head = 0; head < heads; ++head, left += width, right += width) {
      to[head] = narrow<T>(sum_columns<T>(
          width, [&](int64_t at) JO_INLINE { return a.read(left, at) * b.read(right, at); }));
    }
  }
}

}  // namespace

JO_CPU_KERNEL(gather_reduce_v1) {
  const GatherReduce args(call);
  const Edges edges = group_edges(pool, args.edges);
  if (args.table.width == 0) return;
  const Grouping by_source{edges.grouping.offsets, edges.sources, edges.grouping.positions, {}, {}};
  run_pass(pool, edges.grouping, args.table.row_bytes(),
           args.weighted ? weighted_pass(args, edges)
                         : reduction_pass(by_source, args.table, args.statistic));
}

JO_CPU_KERNEL(gather_dot_v1) {
  const GatherDot args(call);
  validate_edges(pool, args.edges);
  if (args.out.width == 0) return;
  dispatch_float(args.a.dtype, [&]<class T>(T) {
    parallel_for(pool, args.edges.count(), grain_for(2 * args.a.row_bytes() + 16),
                 [&](int64_t begin, int64_t end) { dot_edges<T>(args, begin, end); });
  });
}

}  // namespace jagged::cpu
