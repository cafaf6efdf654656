// contract_winners on CUDA: the derivatives of gather_reduce's min and max. `ContractWinners`, in
// signatures.h, has the formula.
//
// A first sweep finds best[s, d] and share[s, d] = 1 / (number of edges that attain it). The
// winners' terms are then summed by source or by target in a second sweep, or over each edge's
// heads by up to a warp each. In a sweep, blocks take equal chunks of the edges in CSR order.
#include "kernels/edges/edges_cuda.cuh"
#include "kernels/segment/reduce_cuda.cuh"

namespace jagged::cuda {
namespace {

// The first sweep's writer. It stores each target's best product, with one winner's share in place
// of the `count`.
template <class V>
struct WinnerStatistics {
  Pointer<Ties<V>> kept;
  int64_t width;
  // If it has data, padding edges were read as -inf. They tie with the best only if every edge is
  // -inf, and then the true count is the degree.
  Index degrees;
  bool ties_with_zero;

  template <int kCount>
  JO_DEVICE void write(int64_t target, int64_t column, int64_t,
                       const States<Ties<V>, kCount>& ties) const {
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const bool all_tie = degrees.data && ties[i].best.value == lowest<V>();
      const V count = all_tie ? static_cast<V>(degrees[target]) : ties[i].sharers(ties_with_zero);
      kept[target * width + column + i] = {ties[i].best, 1 / count};
    }
  }
};

// Reads an edge's share times its two given factors, or 0 if it is not live.
template <class Rows>
struct TermReader : ByRow {
  using Element = typename Rows::Element;
  using V = Accum<Element>;
  using Factor = ContractWinners::Factor;
  static constexpr int kMaxBlocksPerSm = 2;
  ProductReader<Rows> products;
  WinnerStatistics<V> statistics;
  Index targets;
  EndReader<Rows> by_source;
  EndReader<RowReader<Element>> by_target;
  WeightReader<Element> by_edge;
  Factor free;

  template <int kCount>
  JO_DEVICE Pack<V, kCount> read(int64_t edge, int64_t column) const {
    if (targets[edge] < 0) return {};
    const int64_t target = targets[edge] * statistics.width + column;
    const auto values = products.template read<kCount>(edge, column);
    const V factor = free == Factor::kByEdge ? 1 : by_edge.read(edge, column);
    const bool has_left = free != Factor::kBySource, has_right = free != Factor::kByTarget;
    Pack<Element, kCount> left{}, right{};
    if (has_left) left = by_source.template read<kCount>(edge, column);
    if (has_right) right = by_target.template read<kCount>(edge, column);
    Pack<V, kCount> terms;
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Ties<V> ties = statistics.kept[target + i];
      const V term = ties.count * factor * (has_left ? left[i] : 1) * (has_right ? right[i] : 1);
      terms.set(i, where_winner(values[i], ties.best.value, term));
    }
    return terms;
  }

  template <int kCount>
  using Staged = Pack<V, kCount>;

  template <int kCount>
  JO_DEVICE void stage(Staged<kCount>* to, int64_t edge, int64_t column) const {
    *to = read<kCount>(edge, column);
  }
};

// The offsets are left unchecked, because the sweep checks them.
Ordering prepared_order(Stream& stream, const Grouping& end) {
  return {end.prepared.offsets, end.prepared.order, end.rows, false, stream.faults(end.name)};
}

template <class Rows>
void contract(Stream& stream, const ContractWinners& args) {
  using T = typename Rows::Element;
  using V = Accum<T>;
  const Grouping &source = args.edges.source, targets = live_targets(stream, args.edges);
  const bool is_prepared = args.edges.are_prepared();
  const Ordering by_target = is_prepared ? prepared_order(stream, args.edges.target)
                                         : group(stream, RowSegments{targets, {}});
  const int64_t width = args.table.width;
  const Heads heads(args.weights.width, width);
  const IndexedRows table = index_rows(stream, args.table, source.array);
  const ProductReader<Rows> products{EndReader<Rows>(table),
                                     table.table.rows,
                                     {args.weights, heads},
                                     narrow<T>(lowest<V>()),
                                     V(args.largest ? 1 : -1)};
  const WinnerStatistics<V> statistics{stream.scratch<Ties<V>>(targets.segments * width), width,
                                       is_prepared ? args.edges.target.prepared.degrees : Index{},
                                       args.ties_with_zero};
  reduce_segments<Ties<V>>(stream, by_target, products, statistics, width, heads.width);

  const TermReader<Rows> terms{
      {},
      products,
      statistics,
      targets.array,
      EndReader<Rows>(index_rows(stream, args.factors[args.kBySource], source.array)),
      EndReader<RowReader<T>>(index_rows(stream, args.factors[args.kByTarget], targets.array)),
      {args.factors[args.kByEdge], heads},
      args.free};
  if (args.free == args.kByEdge)
    return sum_heads(stream, terms, targets, heads, args.out().pointer<T>());
  const Ordering ordering = args.free == args.kByTarget ? by_target
                            : is_prepared               ? prepared_order(stream, source)
                                                        : group_edges(stream, {targets, source});
  using Writer = std::conditional_t<std::is_same_v<Rows, RowReader<T>>, StatisticWriter<T>,
                                    ConvertingWriter<T>>;
  const Writer writer{args.sum()};
  reduce_segments<Sum<V>>(stream, ordering, terms, writer, width, heads.width);
}

}  // namespace

JO_CUDA_KERNEL(contract_winners_v1) {
  const ContractWinners args(call);
  dispatch_reader<RowReader, WideningReader>(
      args.weights.dtype, args.is_mixed(),
      [&]<class Rows>(std::type_identity<Rows>) { contract<Rows>(stream, args); });
}

}  // namespace jagged::cuda
