// contract_winners on the CPU: the derivatives of gather_reduce's min and max. `ContractWinners`,
// in signatures.h, has the formula.
//
// A first pass over the edges in CSR order finds best[s, d] and share[s, d] = 1 / (number of edges
// that attain it). A second sums the winners' terms by source, by target, or over each edge's
// heads. For a sum by source or target, threads take runs of short segments or pieces of long ones.
// Otherwise they take equal ranges of edges.
#include "kernels/edges/readers_cpu.h"
#include "kernels/segment/reduce_cpu.h"

namespace jagged::cpu {
namespace {

using Factor = ContractWinners::Factor;

// Negates the products for a minimum, so that the loops for max serve min too.
template <class Rows>
struct RankedProducts : WeightedReader<Rows> {
  Accum<typename Rows::Element> sign;

  JO_HOST_DEVICE auto row(int64_t position) const {
    auto row = WeightedReader<Rows>::row(position);
    row.weight *= sign;
    return row;
  }
};

// The first pass. It writes each target's best product and each winner's share, as two
// matrices [S, D]. If `by_target` has columns, the shares are multiplied by it.
template <class Rows>
struct WinnerStatistics {
  using T = typename Rows::Element;
  using State = Ties<Vec<T>>;
  RankedProducts<Rows> reader;
  Accum<T>*best, *shares;
  Matrix by_target;
  bool ties_with_zero;
  Columns<T> columns = reader.head_columns();

  int64_t vectors() const { return reader.heads() * columns.vectors(); }

  JO_HOST_DEVICE void fold(int64_t begin, int64_t end, State* states) const {
    fold_heads(reader, columns, begin, end, states);
  }

  JO_HOST_DEVICE void finish(int64_t target, int64_t count, const State* states) const {
    const Columns<Accum<T>> wide{columns.width};
    for (int64_t head = 0; head < reader.heads(); ++head, states += columns.vectors()) {
      const int64_t at = target * reader.table.width + head * columns.width;
      wide.write(best + at,
                 [&](int64_t i, int64_t) { return count ? states[i].best.value : Vec<T>{}; });
      wide.write(shares + at, [&](int64_t i, int64_t) {
        return count ? 1 / states[i].sharers(ties_with_zero) : Vec<T>{};
      });
    }
    if (count == 0) return;
    const T* const factors = by_target.as<T>() + target * by_target.stride;
    Accum<T>* const row = shares + target * reader.table.width;
    const int64_t width = by_target.width, step = by_target.column_stride;
    int64_t at = 0;
    for (; step == 1 && at + kLanes<T> <= width; at += kLanes<T>) {
      store(row + at, load(row + at) * load(factors + at));
    }
    for (; at < width; ++at) row[at] *= widen(factors[at * step]);
  }
};

// Reads one head of the terms of a source's edges, whose shares have their target's factor already.
// This is the backward pass of every min or max, so it does no more for an edge than it must.
template <class Rows>
struct SourceTermReader {
  using T = typename Rows::Element;
  struct Row {
    int64_t target;  // The offset of the head in `best` and `shares`.
    Accum<T> weight, factor;
  };
  Rows table;
  RowReader<T> weights, by_edge;
  RowReader<Accum<T>> best, shares;
  Index targets, order;  // By position.
  Accum<T> sign;
  int64_t sources;
  decltype(std::declval<Rows>().at(0)) source = nullptr;
  int64_t head = 0, first_column = 0;

  JO_HOST_DEVICE int64_t heads() const { return weights.width; }

  JO_HOST_DEVICE Row row(int64_t position) const {
    const int64_t edge = order.data ? order[position] : position;
    return {targets[position] * best.stride + first_column, widen(*weights.at(edge, head)) * sign,
            widen(*by_edge.at(edge, head))};
  }

  template <bool kMayPassEnd = true>
  JO_HOST_DEVICE Vec<T> read(const Row& row, int64_t column) const {
    return where_winner(
        table.template read<kMayPassEnd>(source, first_column + column) * row.weight,
        best.template read<kMayPassEnd>(best.data + row.target, column),
        shares.template read<kMayPassEnd>(shares.data + row.target, column) * row.factor);
  }

  JO_HOST_DEVICE void prefetch(int64_t position, int64_t column, int64_t columns) const {
    const int64_t ahead = min(position + kEdgesAhead, targets.size - 1);
    const int64_t at = targets[ahead] * best.stride + first_column + column;
    prefetch_element(best.data, at, columns * sizeof(Accum<T>));
    prefetch_element(shares.data, at, columns * sizeof(Accum<T>));
    if (order.data) prefetch_element(weights.data, order[ahead] * weights.stride, 1);
  }

  // Points it at the source of the edge at `position`. Modified edges may name one out of range.
  JO_HOST_DEVICE void start_at(int64_t position) {
    const int64_t number = table.order[order.data ? order[position] : position];
    source = table.at(is_within(number, sources) ? number : 0);
  }
};

// Reads one head of an edge's share times its two given factors, of which one is by source.
template <class Rows>
struct TermReader {
  using T = typename Rows::Element;
  // Each pointer is to the start of the head. The free factor's is null.
  struct Row {
    decltype(std::declval<Rows>().at(0)) table, by_source;
    const T* by_target;
    int64_t target;  // The offset of the head in `best` and `shares`.
    Accum<T> weight, factor;
  };
  Rows table, by_source;  // These two readers and the next three take edge numbers.
  RowReader<T> by_target, weights, by_edge;
  RowReader<Accum<T>> best, shares;
  Index source_ids, targets, order;
  Factor free;
  Accum<T> sign;
  // Bounds for the ids, which may be out of range if prepared edges were modified.
  int64_t sources, segments;
  int64_t head = 0, first_column = 0;

  JO_HOST_DEVICE int64_t heads() const { return weights.width; }

  JO_HOST_DEVICE Row row(int64_t position) const {
    const int64_t edge = order.data ? order[position] : position;
    const bool is_live = is_within(source_ids[edge], sources) && is_within(targets[edge], segments);
    const auto of = [&](const auto& rows)
                        JO_INLINE { return rows.at(is_live ? rows.order[edge] : 0, first_column); };
    return {of(table),
            of(by_source),
            free == Factor::kByTarget ? nullptr : of(by_target),
            (is_live ? targets[edge] : 0) * table.width + first_column,
            widen(*weights.at(edge, head)) * sign,
            free == Factor::kByEdge ? 1 : widen(*by_edge.at(edge, head))};
  }

  template <bool = true>
  JO_HOST_DEVICE Vec<T> read(const Row& row, int64_t column) const {
    Vec<T> term = shares.read(shares.data + row.target, column) * row.factor;
    term *= by_source.read(row.by_source, column);
    if (free != Factor::kByTarget) term *= by_target.read(row.by_target, column);
    return where_winner(table.read(row.table, column) * row.weight,
                        best.read(best.data + row.target, column), term);
  }

  JO_HOST_DEVICE void prefetch(int64_t, int64_t, int64_t) const {}
};

template <class Reader>
struct TermSums {
  using T = typename Reader::T;
  using State = Sum<Vec<T>>;
  Reader reader;
  Columns<T> columns;
  Statistic sum;

  int64_t vectors() const { return reader.heads() * columns.vectors(); }

  JO_HOST_DEVICE void fold(int64_t begin, int64_t end, State* states) const {
    Reader own = reader;
    if constexpr (requires { own.source; }) {
      if (begin < end) own.start_at(begin);
    }
    fold_heads(own, columns, begin, end, states);
  }

  JO_HOST_DEVICE void finish(int64_t segment, int64_t count, const State* states) const {
    for (int64_t head = 0; head < reader.heads(); ++head, states += columns.vectors()) {
      write_statistic(sum, columns, segment * sum.out.width + head * columns.width, count, states);
    }
  }
};

template <class Rows, class T = typename Rows::Element>
void sum_each_edge(const ContractWinners& args, TermReader<Rows> reader, int64_t begin,
                   int64_t end) {
  const int64_t width = reader.table.width / reader.heads();
  for (int64_t edge = begin; edge < end; ++edge) {
    const bool is_slack = args.edges.is_slack(edge);
    for (reader.head = 0; reader.head < reader.heads(); ++reader.head) {
      T& out = args.out().as<T>()[edge * reader.heads() + reader.head];
      out = T{};
      if (is_slack) continue;
      reader.first_column = reader.head * width;
      const auto row = reader.row(edge);
      out = narrow<T>(
          sum_columns<T>(width, [&](int64_t at) JO_INLINE { return reader.read(row, at); }));
    }
  }
}

template <class Rows, class T = typename Rows::Element>
void contract(Pool& pool, const ContractWinners& args, Edges edges) {
  const Index &sources = args.edges.source.array, &targets = args.edges.target.array;
  const int64_t count = args.edges.target.segments, width = args.table.width;
  const int64_t cost = 4 * args.table.row_bytes();
  const Scratch<Accum<T>> best(count * width), shares(count * width);
  const Accum<T> sign = args.largest ? 1 : -1;
  const IndexedRows by_position(pool, args.table, edges.sources);
  const bool is_by_source = args.free == Factor::kBySource;
  const WinnerStatistics<Rows> statistics{{{by_position, args.weights, edges.ordering}, sign},
                                          best.data(),
                                          shares.data(),
                                          is_by_source ? args.factors[Factor::kByTarget] : Matrix{},
                                          args.ties_with_zero};
  run_pass(pool, edges.ordering, args.table.row_bytes(), fold_pass(edges.ordering, statistics));

  const IndexedRows table(pool, args.table, sources);
  if (is_by_source) {
    edges = group_edges(pool, {args.edges.target, args.edges.source});
    const SourceTermReader<Rows> reader{{table.table, table.rows},
                                        {args.weights, {}},
                                        {args.factors[Factor::kByEdge], {}},
                                        {{best.data(), count, width}, {}},
                                        {{shares.data(), count, width}, {}},
                                        edges.sources,
                                        edges.ordering.order,
                                        sign,
                                        table.table.rows};
    const TermSums<SourceTermReader<Rows>> sums{reader, statistics.columns, args.sum()};
    return run_pass(pool, edges.ordering, cost, fold_pass(edges.ordering, sums));
  }
  const IndexedRows by_source(pool, args.factors[Factor::kBySource], sources),
      by_target(pool, args.factors[Factor::kByTarget], targets);
  const TermReader<Rows> reader{{table.table, table.rows},
                                {by_source.table, by_source.rows},
                                {by_target.table, by_target.rows},
                                {args.weights, {}},
                                {args.factors[Factor::kByEdge], {}},
                                {{best.data(), count, width}, {}},
                                {{shares.data(), count, width}, {}},
                                sources,
                                targets,
                                args.free == Factor::kByEdge ? Index{} : edges.ordering.order,
                                args.free,
                                sign,
                                args.table.rows,
                                count};
  if (args.free == Factor::kByEdge) {
    parallel_for(pool, args.edges.count(), grain_for(cost),
                 [&](int64_t begin, int64_t end) { sum_each_edge(args, reader, begin, end); });
  } else {
    const TermSums<TermReader<Rows>> sums{reader, statistics.columns, args.sum()};
    run_pass(pool, edges.ordering, cost, fold_pass(edges.ordering, sums));
  }
}

}  // namespace

JO_CPU_KERNEL(contract_winners_v1) {
  const ContractWinners args(call);
  Edges edges = group_edges(pool, args.edges);
  if (args.table.width == 0) return fill_rows(pool, args.out(), 0, args.out().rows, {});
  dispatch_reader<RowReader, WideningReader>(
      args.weights.dtype, args.is_mixed(),
      [&]<class Rows>(std::type_identity<Rows>) { contract<Rows>(pool, args, std::move(edges)); });
}

}  // namespace jagged::cpu
