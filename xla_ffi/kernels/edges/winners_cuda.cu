#include "kernels/edges/edges_cuda.cuh"
#include "kernels/segment/reduce_cuda.cuh"

namespace jagged::cuda {
namespace {

// Keeps each target's best product. A kept state's `count` holds each winner's share.
template <class V>
struct Tally {
  Ties<V>* kept;
  int64_t width;

  template <int kCount>
  JO_DEVICE void write(int64_t target, int64_t column, int64_t,
                       const States<Ties<V>, kCount>& ties) const {
    JO_UNROLL
    for (int i = 0; i < kCount; ++i)
      kept[target * width + column + i] = {ties[i].best, 1 / ties[i].count};
  }
};

// Reads a live edge's share times its two given factors. The free factor is null.
template <class T>
struct TermReader {
  using Element = T;
  using V = Accum<T>;
  ProductReader<T> products;
  Tally<V> tally;
  Index targets;
  const T *by_source, *by_target, *by_edge;

  template <int kCount>
  JO_DEVICE Pack<V, kCount> read(int64_t edge, int64_t column) const {
    const int64_t source = products.sources[edge] * tally.width + column;
    const int64_t target = targets[edge] * tally.width + column;
    const auto values = products.template read<kCount>(edge, column);
    const V factor = by_edge ? widen(by_edge[products.heads.place(edge, column)]) : 1;
    Pack<T, kCount> left{}, right{};
    if (by_source) left = load<kCount>(by_source + source);
    if (by_target) right = load<kCount>(by_target + target);
    Pack<V, kCount> terms;
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Ties<V> ties = tally.kept[target + i];
      const V term = ties.count * factor * (by_source ? left[i] : 1) * (by_target ? right[i] : 1);
      terms.set(i, where_winner(values[i], ties.best.value, term));
    }
    return terms;
  }
};

template <class T>
void contract(Stream& stream, const ContractWinners& args) {
  using V = Accum<T>;
  const Grouping &source = args.edges.source, targets = live_targets(stream, args.edges);
  const Ordering by_target = group(stream, RowSegments{targets, {}});
  const int64_t width = args.table.width;
  const Heads heads(args.weights.width, width);
  const ProductReader<T> products{RowReader<T>(args.table), source.array, source.segments,
                                  args.weights.as<T>(),     heads,        T{},
                                  V(args.largest ? 1 : -1)};
  const Tally<V> tally{stream.scratch<Ties<V>>(targets.segments * width), width};
  reduce_segments<Ties<V>>(stream, by_target, products, tally, width, heads.width);

  const auto given = [&](int factor) {
    return factor == args.free ? nullptr : args.factors[factor].as<T>();
  };
  const TermReader<T> terms{products, tally, targets.array, given(0), given(1), given(2)};
  if (args.free == args.kByEdge)
    return sum_heads(stream, terms, targets, heads, args.out().as<T>());
  const Ordering ordering =
      args.free == args.kByTarget ? by_target : group_edges(stream, {targets, source});
  const StatisticWriter<T> writer{{Reduce::kSum, args.out(), {}}};
  reduce_segments<Sum<V>>(stream, ordering, terms, writer, width, heads.width);
}

}  // namespace

JO_CUDA_KERNEL(contract_winners_v1) {
  const ContractWinners args(call);
  dispatch_float(args.table.dtype, [&]<class T>(T) { contract<T>(stream, args); });
}

}  // namespace jagged::cuda
