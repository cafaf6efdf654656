#include "kernels/edges/edges_cpu.h"
#include "kernels/segment/passes_cpu.h"

namespace jagged::cpu {
namespace {

using Factor = ContractWinners::Factor;

// Negates the products when the smallest wins.
template <class T>
struct RankedProducts : WeightedReader<T> {
  Accum<T> sign;

  JO_SHARED auto row(int64_t position) const {
    auto row = WeightedReader<T>::row(position);
    row.weight *= sign;
    return row;
  }
};

// Writes each target's best product, and each winner's share, as two matrices like the result.
template <class T>
struct Tally {
  using State = Ties<Vec<T>>;
  RankedProducts<T> reader;
  Accum<T>*best, *shares;
  Columns<T> columns = reader.head_columns();

  int64_t vectors() const { return reader.heads() * columns.vectors(); }

  JO_SHARED void fold(int64_t begin, int64_t end, State* states) const {
    fold_heads(reader, columns, begin, end, states);
  }

  JO_SHARED void finish(int64_t target, int64_t count, const State* states) const {
    const Columns<Accum<T>> wide{columns.width};
    for (int64_t head = 0; head < reader.heads(); ++head, states += columns.vectors()) {
      const int64_t at = target * reader.table.width + head * columns.width;
      wide.write(best + at,
                 [&](int64_t i, int64_t) { return count ? states[i].best.value : Vec<T>{}; });
      wide.write(shares + at,
                 [&](int64_t i, int64_t) { return count ? 1 / states[i].count : Vec<T>{}; });
    }
  }
};

// Reads one head of an edge's share times its two given factors.
template <class T>
struct TermReader {
  struct Row {
    int64_t source, target;  // Elements, at the start of the head.
    Accum<T> weight, factor;
  };
  RowReader<T> table, weights, by_source, by_target, by_edge;
  RowReader<Accum<T>> best, shares;
  Index sources, targets, order;
  Factor free;
  Accum<T> sign;
  int64_t head = 0, first_column = 0;

  JO_SHARED int64_t heads() const { return weights.width; }

  JO_SHARED Row row(int64_t position) const {
    const int64_t edge = order.data ? order[position] : position;
    return {sources[edge] * table.width + first_column, targets[edge] * table.width + first_column,
            widen(weights.row(edge)[head]) * sign,
            free == Factor::kByEdge ? 1 : widen(by_edge.row(edge)[head])};
  }

  template <bool = true>
  JO_SHARED Vec<T> read(const Row& row, int64_t column) const {
    const auto at = [&](const auto& matrix, int64_t element)
                        JO_INLINE { return matrix.read(matrix.data + element, column); };
    Vec<T> term = at(shares, row.target) * row.factor;
    if (free != Factor::kBySource) term *= at(by_source, row.source);
    if (free != Factor::kByTarget) term *= at(by_target, row.target);
    return where_winner(at(table, row.source) * row.weight, at(best, row.target), term);
  }

  JO_SHARED void prefetch(int64_t, int64_t, int64_t) const {}
};

template <class T>
struct TermSums {
  using State = Sum<Vec<T>>;
  TermReader<T> reader;
  Columns<T> columns;
  T* out;

  int64_t vectors() const { return reader.heads() * columns.vectors(); }

  JO_SHARED void fold(int64_t begin, int64_t end, State* states) const {
    fold_heads(reader, columns, begin, end, states);
  }

  JO_SHARED void finish(int64_t segment, int64_t count, const State* states) const {
    for (int64_t head = 0; head < reader.heads(); ++head, states += columns.vectors()) {
      columns.write(out + segment * reader.table.width + head * columns.width,
                    [&](int64_t i, int64_t) { return count ? states[i].value : Vec<T>{}; });
    }
  }
};

template <class T>
void sum_each_edge(const ContractWinners& args, TermReader<T> reader, int64_t begin, int64_t end) {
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

template <class T>
void contract(Pool& pool, const ContractWinners& args, Edges edges) {
  const Matrix& table = args.table;
  const int64_t targets = args.edges.target.segments, cost = 4 * table.row_bytes();
  const Scratch<Accum<T>> best(targets * table.width), shares(targets * table.width);
  const Accum<T> sign = args.largest ? 1 : -1;
  const Tally<T> tally{{{table, args.weights, edges}, sign}, best.data(), shares.data()};
  run_pass(pool, edges.ordering, table.row_bytes(), fold_pass(edges.ordering, tally));

  if (args.free == Factor::kBySource)
    edges = group_edges(pool, {args.edges.target, args.edges.source});
  const TermReader<T> reader{{table, {}},
                             {args.weights, {}},
                             {args.factors[Factor::kBySource], {}},
                             {args.factors[Factor::kByTarget], {}},
                             {args.factors[Factor::kByEdge], {}},
                             {{best.data(), targets, table.width}, {}},
                             {{shares.data(), targets, table.width}, {}},
                             args.edges.source.array,
                             args.edges.target.array,
                             args.free == Factor::kByEdge ? Index{} : edges.ordering.order,
                             args.free,
                             sign};
  if (args.free == Factor::kByEdge) {
    parallel_for(pool, args.edges.count(), grain_for(cost),
                 [&](int64_t begin, int64_t end) { sum_each_edge(args, reader, begin, end); });
  } else {
    const TermSums<T> sums{reader, tally.columns, args.out().as<T>()};
    run_pass(pool, edges.ordering, cost, fold_pass(edges.ordering, sums));
  }
}

}  // namespace

JO_CPU_KERNEL(contract_winners_v1) {
  const ContractWinners args(call);
  Edges edges = group_edges(pool, args.edges);
  if (args.table.width == 0) return fill_rows(pool, args.out(), 0, args.out().rows, {});
  dispatch_float(args.table.dtype, [&]<class T>(T) { contract<T>(pool, args, std::move(edges)); });
}

}  // namespace jagged::cpu
