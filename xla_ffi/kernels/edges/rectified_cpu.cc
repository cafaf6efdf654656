#include <algorithm>

#include "kernels/edges/readers_cpu.h"
#include "kernels/edges/rectified.h"
#include "kernels/segment/reduce_cpu.h"

namespace jagged::cpu {
namespace {

using Args = ContractRectified;

template <class Rows>
struct AddendReader {
  using A = typename Rows::Element;
  using Pointer = decltype(std::declval<Rows>().at(0));
  struct Row {
    Pointer a, b, own;  // Null if absent.
  };
  Rows a, b, rows, projection;

  explicit AddendReader(const Args::Addends& given)
      : a(given.a, {}), b(given.b, {}), rows(given.rows, {}), projection(given.projection, {}) {}

  JO_SHARED Row row(int64_t source, int64_t target, int64_t edge) const {
    return {a.width ? a.at(source) : nullptr, b.width ? b.at(target) : nullptr,
            rows.width ? rows.at(edge) : nullptr};
  }

  template <bool kMayPassEnd>
  JO_SHARED Vec<A> read(const Row& row, int64_t column) const {
    Vec<A> sum = row.a ? a.template read<kMayPassEnd>(row.a, column) : Vec<A>{};
    if (row.b) sum += b.template read<kMayPassEnd>(row.b, column);
    if (!row.own) return sum;
    if (!projection.width) return sum + rows.template read<kMayPassEnd>(row.own, column);
    for (int64_t k = 0; k < rows.width; ++k) {
      sum += projection.template read<kMayPassEnd>(projection.at(k), column) *
             rows.template read<false, 1>(row.own, k);
    }
    return sum;
  }
};

// The number need not be in range. A matrix that is absent, or whose rows are all one, asks
// nothing.
template <class T>
JO_SHARED void prefetch_row(const RowReader<T>& rows, int64_t number) {
  const int64_t bytes = lesser(rows.width, rows.stride) * sizeof(T);
  prefetch_element(rows.data, number * rows.stride, lesser(bytes, 8 * kCacheLine));
}

template <class A>
JO_SHARED void prefetch_row(const WideningReader<A>& rows, int64_t number) {
  prefetch_row(rows.bytes, number);
}

// Reads one head of an edge's gate times its given factors.
template <class Rows>
struct GatedReader {
  using A = typename Rows::Element;
  using Addends = AddendReader<Rows>;
  struct Row {
    typename Addends::Row gate, term;
    typename Addends::Pointer scales;
    A weight;
  };
  Addends gate, term;
  Rows scales, weights;
  A slope;
  bool has_term, own_term;
  int64_t head_count, head = 0, first_column = 0;

  explicit GatedReader(const Args& args)
      : gate(args.gate),
        term(args.has_term() ? args.term : Args::Addends{}),
        scales(args.scales, {}),
        weights(args.weights, {}),
        slope(static_cast<A>(args.slope)),
        has_term(args.has_term()),
        own_term(args.own_term),
        head_count(args.heads) {}

  JO_SHARED int64_t heads() const { return head_count; }

  JO_SHARED Row row_of(int64_t source, int64_t target, int64_t edge) const {
    return {gate.row(source, target, edge),
            has_term && !own_term ? term.row(source, target, edge) : typename Addends::Row{},
            scales.width ? scales.at(target) : nullptr,
            weights.width ? weights.template read<false, 1>(weights.at(edge), head) : 1};
  }

  template <bool kMayPassEnd = true>
  JO_SHARED Vec<A> read(const Row& row, int64_t column) const {
    if constexpr (std::is_same_v<Rows, RowReader<float>>) {
      return compute<kMayPassEnd>(row, first_column + column);
    } else {
      return compute_apart(row, first_column + column);
    }
  }

  // For rows that are read out of order.
  JO_SHARED void prefetch_source(int64_t source) const { prefetch_row(gate.a, source); }
  JO_SHARED void prefetch_target(int64_t target) const {
    prefetch_row(gate.b, target), prefetch_row(scales, target);
  }
  JO_SHARED void prefetch_edge(int64_t edge) const {
    prefetch_row(gate.rows, edge), prefetch_row(weights, edge);
  }

 private:
  template <bool kMayPassEnd>
  JO_SHARED Vec<A> compute(const Row& row, int64_t column) const {
    const Vec<A> own = gate.template read<kMayPassEnd>(row.gate, column);
    Vec<A> value = splat<A>(row.weight);
    if (row.scales) value *= scales.template read<kMayPassEnd>(row.scales, column);
    if (has_term) value *= own_term ? own : read_term(row.term, column);
    return gated(own, slope, value);
  }

  __attribute__((noinline)) Vec<A> compute_apart(const Row& row, int64_t column) const {
    return compute<true>(row, column);
  }

  __attribute__((noinline)) Vec<A> read_term(typename Addends::Row row, int64_t column) const {
    return term.template read<true>(row, column);
  }
};

// The same by position, among the edges that have the end `segment`.
template <class Rows>
struct SortedReader : GatedReader<Rows> {
  Index neighbors, order;
  bool by_source;
  int64_t segment = 0;

  JO_SHARED int64_t edge(int64_t position) const { return order.data ? order[position] : position; }

  JO_SHARED auto row(int64_t position) const {
    const int64_t other = neighbors[position];
    return this->row_of(by_source ? segment : other, by_source ? other : segment, edge(position));
  }

  JO_SHARED void prefetch(int64_t position, int64_t column, int64_t) const {
    if (this->first_column + column > 0) return;
    const int64_t ahead = lesser(position + 12, neighbors.size - 1);
    by_source ? this->prefetch_target(neighbors[ahead]) : this->prefetch_source(neighbors[ahead]);
    this->prefetch_edge(edge(ahead));
  }
};

template <class Rows>
struct GatedSums {
  using A = typename Rows::Element;
  using State = Sum<Vec<A>>;
  SortedReader<Rows> reader;
  Columns<A> columns;
  Statistic sum;

  int64_t vectors() const { return reader.heads() * columns.vectors(); }

  void fold_segment(int64_t segment, int64_t begin, int64_t end, State* states) const {
    SortedReader<Rows> own = reader;
    own.segment = segment;
    fold_heads(own, columns, begin, end, states);
  }

  JO_SHARED void finish(int64_t segment, int64_t count, const State* states) const {
    for (int64_t head = 0; head < reader.heads(); ++head, states += columns.vectors()) {
      write_states(sum, columns, segment * sum.out.width + head * columns.width, count, states);
    }
  }
};

template <class Rows>
void sum_by_end(Pool& pool, const Args& args) {
  const bool by_source = args.free == Args::kA;
  const Edges edges =
      group_edges(pool, by_source ? EdgeEnds{args.edges.target, args.edges.source} : args.edges);
  const GatedSums<Rows> sums{
      {GatedReader<Rows>(args), edges.sources, edges.ordering.order, by_source},
      {args.width / args.heads},
      {Reduce::kSum, args.out, {}}};
  run_pass(pool, edges.ordering, 2 * args.out.row_bytes(), fold_pass(edges.ordering, sums));
}

// Calls `take(edge, head, read)` for each live edge in begin:end, where `read(column)` gives a
// vector of that head; and `skip(edge)` for the rest.
template <class Rows, class Take, class Skip>
void for_each_head(const Args& args, int64_t begin, int64_t end, const Take& take,
                   const Skip& skip) {
  GatedReader<Rows> reader(args);
  const Grouping source = args.edges.source, target = args.edges.target;
  const int64_t width = args.width / args.heads;
  for (int64_t edge = begin; edge < end; ++edge) {
    const int64_t ahead = lesser(edge + 12, source.rows - 1);
    reader.prefetch_source(source.array[ahead]);
    reader.prefetch_target(target.array[ahead]);
    const int64_t from = source.array[edge], to = target.array[edge];
    if (!is_within(from, source.segments) || !is_within(to, target.segments)) {
      skip(edge);
      continue;
    }
    for (reader.head = 0; reader.head < reader.heads(); ++reader.head) {
      reader.first_column = reader.head * width;
      const auto row = reader.row_of(from, to, edge);
      take(edge, reader.head, [&](int64_t column) JO_INLINE { return reader.read(row, column); });
    }
  }
}

template <class Rows, class A = typename Rows::Element>
void write_head_sums(const Args& args, int64_t begin, int64_t end) {
  const int64_t heads = args.heads, width = args.width / heads;
  A* const out = args.out.as<A>();
  for_each_head<Rows>(
      args, begin, end,
      [&](int64_t edge, int64_t head, const auto& read)
          JO_INLINE { out[edge * heads + head] = sum_columns<A>(width, read); },
      [&](int64_t edge) { std::fill_n(out + edge * heads, heads, 0); });
}

// Whole rows, the first at `out`.
template <class Rows, class A = typename Rows::Element>
void write_gated(const Args& args, int64_t begin, int64_t end, A* out) {
  const int64_t width = args.width;
  const Columns<A> columns{width / args.heads};
  for_each_head<Rows>(
      args, begin, end,
      [&](int64_t edge, int64_t head, const auto& read) JO_INLINE {
        columns.write(out + (edge - begin) * width + head * columns.width,
                      [&](int64_t, int64_t column) JO_INLINE { return read(column); });
      },
      [&](int64_t edge) { std::fill_n(out + (edge - begin) * width, width, 0); });
}

constexpr int64_t kTileEdges = 32;

// Calls `take(first, last, their rows)` for a few of the edges begin:end at a time. Zeros fill
// the rest of the tile, and a vector after it.
template <class Rows, class Take, class A = typename Rows::Element>
void for_each_tile(const Args& args, int64_t begin, int64_t end, const Take& take) {
  const int64_t size = kTileEdges * args.width + kLanes<A>;
  const Scratch<A> tile(size);
  for (int64_t first = begin; first < end; first += kTileEdges) {
    const int64_t last = lesser(end, first + kTileEdges);
    write_gated<Rows>(args, first, last, tile.data());
    std::fill(tile.data() + (last - first) * args.width, tile.data() + size, 0);
    take(first, last, RowReader<A>({tile.data(), last - first, args.width}, {}));
  }
}

template <class Rows, class A = typename Rows::Element>
void project_back(const Args& args, int64_t begin, int64_t end) {
  const Rows projection(args.term.projection, {});
  for_each_tile<Rows>(args, begin, end, [&](int64_t first, int64_t last, RowReader<A> tile) {
    for (int64_t edge = first; edge < last; ++edge) {
      const bool is_slack = args.edges.is_slack(edge);
      for (int64_t k = 0; k < args.out.width; ++k) {
        const auto product = [&](int64_t at) JO_INLINE {
          return tile.read(tile.at(edge - first), at) * projection.read(projection.at(k), at);
        };
        args.out.as<A>()[edge * args.out.width + k] =
            is_slack ? 0 : sum_columns<A>(args.width, product);
      }
    }
  });
}

// Parts follow the shapes, and each adds its tiles up in double.
template <class Rows, class A = typename Rows::Element>
void sum_outer_products(Pool& pool, const Args& args) {
  const int64_t count = args.edges.count(), width = args.width, size = args.out.rows * width;
  const int64_t each = std::max({ceil_div(count, 64), 16 * args.out.rows, int64_t{1024}});
  const int64_t parts = ceil_div(count, each);
  const Scratch<double> totals(parts * size);
  const Rows rows(args.term.rows, {});
  parallel_for(pool, count, each, [&](int64_t begin, int64_t end) {
    double* const own = &totals[begin / each * size];
    std::fill_n(own, size, 0);
    const Scratch<A> sums(width);
    for_each_tile<Rows>(args, begin, end, [&](int64_t first, int64_t last, RowReader<A> tile) {
      bool is_live[kTileEdges];
      for (int64_t i = 0; i < last - first; ++i) is_live[i] = !args.edges.is_slack(first + i);
      for (int64_t k = 0; k < rows.width; ++k) {
        A factors[kTileEdges] = {};
        for (int64_t i = 0; i < last - first; ++i) {
          factors[i] = is_live[i] ? rows.template read<false, 1>(rows.at(first + i), k) : 0;
        }
        Columns<A>{width}.write(sums.data(), [&](int64_t, int64_t column) JO_INLINE {
          Vec<A> partial[4] = {};
          for (int64_t i = 0; i < kTileEdges; i += 4) {
#pragma GCC unroll 4
            for (int j = 0; j < 4; ++j) partial[j] += load(tile.at(i + j, column)) * factors[i + j];
          }
          return (partial[0] + partial[1]) + (partial[2] + partial[3]);
        });
        for (int64_t column = 0; column < width; ++column) own[k * width + column] += sums[column];
      }
    });
  });
  for (int64_t i = 0; i < size; ++i) {
    double total = 0;
    for (int64_t part = 0; part < parts; ++part) total += totals[part * size + i];
    args.out.as<A>()[i] = static_cast<A>(total);
  }
}

template <class Rows, class A = typename Rows::Element>
void contract(Pool& pool, const Args& args) {
  if (args.free == Args::kProjection) return sum_outer_products<Rows>(pool, args);
  if (args.free != Args::kRows && args.free != Args::kWeights) return sum_by_end<Rows>(pool, args);
  const int64_t grain = grain_for(2 * args.width * sizeof(A));
  parallel_for(pool, args.edges.count(), grain, [&](int64_t begin, int64_t end) {
    if (args.free == Args::kWeights) return write_head_sums<Rows>(args, begin, end);
    if (args.term.projection.width) return project_back<Rows>(args, begin, end);
    write_gated<Rows>(args, begin, end, args.out.as<A>() + begin * args.width);
  });
}

}  // namespace

JO_CPU_KERNEL(contract_rectified_v1) {
  const Args args(call);
  if (args.is_trivial()) return fill_rows(pool, args.out, 0, args.out.rows, {});
  if (args.out.dtype == DType::kFloat64) return contract<WideningReader<double>>(pool, args);
  args.all_float32 ? contract<RowReader<float>>(pool, args)
                   : contract<WideningReader<float>>(pool, args);
}

}  // namespace jagged::cpu
