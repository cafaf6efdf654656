#include "kernels/edges/edges_cpu.h"
#include "kernels/segment/reduce_cpu.h"
#include "kernels/segment/reduce_unsorted_cpu.h"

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
    if constexpr (std::is_same_v<State, Sum<Vec<T>>> && std::is_same_v<Accum<T>, float>) {
      if (reader.heads() > 1 && columns.vectors() <= 2) return fold_across(begin, end, states);
    }
    fold_heads(reader, columns, begin, end, states);
  }

  // Heads of one or two vectors go through the edges together, four vectors at a time.
  __attribute__((noinline)) void fold_across(int64_t begin, int64_t end, State* states) const {
    constexpr int kBlock = 4;
    const RowReader<T> table = reader.table, weights = reader.weights;
    const int64_t count = vectors(), shift = columns.vectors() - 1;
    for (int64_t first = 0; first < count; first += kBlock) {
      State held[kBlock];
      int64_t heads[kBlock], starts[kBlock];
#pragma GCC unroll 4
      for (int i = 0; i < kBlock; ++i) {
        const int64_t vector = lesser(first + i, count - 1);
        heads[i] = vector >> shift;
        starts[i] = heads[i] * columns.width + columns.start(vector & shift);
      }
      const int64_t span = (heads[kBlock - 1] + 1) * columns.width - starts[0];
      for (int64_t position = begin; position < end; ++position) {
        table.prefetch(position, starts[0], span);
        weights.prefetch(position, heads[0], 1);
        const T *row = table.row(position), *factors = weights.row(position);
#pragma GCC unroll 4
        for (int i = 0; i < kBlock; ++i) {
          held[i].push(table.read(row, starts[i]) * widen(factors[heads[i]]));
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kBlock; ++i) states[lesser(first + i, count - 1)] = held[i];
    }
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
      return fold_pass(edges.ordering, Body{{args.table, args.weights, edges}, args.statistic});
    }
  });
}

bool is_better_unsorted(Pool& pool, const GatherReduce& args) {
  const Grouping& target = args.edges.target;
  const DType dtype = args.table.dtype;
  return args.statistic.reduce <= Reduce::kMean && (!args.weighted || args.weights.width == 1) &&
         dtype != DType::kInt32 && dtype != DType::kInt64 && is_worth_a_table(target, args.table) &&
         widened_row_bytes(args.table) <= kVectorBytes && !is_sorted(pool, target);
}

template <class T, int kCount>
void sum_unsorted(Pool& pool, const GatherReduce& args) {
  const T* weights = args.weighted ? args.weights.as<T>() : nullptr;
  reduce_narrow<T, Reducer<Sum>, kCount>(
      pool, args.edges.target, args.statistic,
      [weights, table = NarrowRows<kCount, T>(args.table), rows = args.table.rows,
       sources = args.edges.source.array](auto& state, int64_t edge) JO_INLINE {
        const int64_t source = sources[edge];
        if (!is_within(source, rows)) return false;
        state.push(weights ? table[source] * widen(weights[edge]) : table[source]);
        return true;
      });
}

}  // namespace

JO_CPU_KERNEL(gather_reduce_v2) {
  const GatherReduce args(call);
  if (is_better_unsorted(pool, args)) {
    validate_edges(pool, args.edges);
    return dispatch_float(args.table.dtype, [&]<class T>(T) {
      if (args.table.width == 1) return sum_unsorted<T, 1>(pool, args);
      with_narrow_lanes<T, kVectorBytes>(
          args.table.width, [&]<int kCount>() { sum_unsorted<T, kCount>(pool, args); });
    });
  }
  const Edges edges = group_edges(pool, args.edges);
  if (args.table.width == 0) return;
  const Ordering by_source{edges.ordering.offsets, edges.sources, edges.ordering.positions, {}, {}};
  run_pass(pool, edges.ordering, args.table.row_bytes(),
           args.weighted ? weighted_pass(args, edges)
                         : reduction_pass(by_source, args.table, args.statistic));
}

}  // namespace jagged::cpu
