#pragma once

#include "kernels/edges/signatures.h"
#include "kernels/segment/packed_cpu.h"

namespace jagged::cpu {

// Throws for the first bad edge. Returns whether any is slack by its source alone.
bool validate_edges(Pool& pool, const EdgeEnds& ends);

// The live edges, in order of their targets.
struct Edges {
  Ordering ordering;  // Its rows are edges.
  Index sources;      // By position.
  ScratchIndex own_sources;
};

Edges group_edges(Pool& pool, const EdgeEnds& ends);

// Reads one head of weight * table[source], by position.
template <class T>
struct WeightedReader {
  struct Row {
    const T* values;
    Accum<T> weight;
  };
  RowReader<T> table, weights;
  int64_t head = 0, first_column = 0;

  WeightedReader(const Matrix& table, const Matrix& weights, const Edges& edges)
      : table(table, edges.sources), weights(weights, edges.ordering.order) {}

  JO_SHARED int64_t heads() const { return weights.width; }
  Columns<T> head_columns() const { return {table.width / heads()}; }

  JO_SHARED Row row(int64_t position) const {
    return {table.row(position) + first_column, widen(weights.row(position)[head])};
  }
  template <bool kMayPassEnd = true>
  JO_SHARED Vec<T> read(const Row& row, int64_t column) const {
    return table.template read<kMayPassEnd>(row.values, column) * row.weight;
  }
  JO_SHARED void prefetch(int64_t position, int64_t column, int64_t columns) const {
    table.prefetch(position, first_column + column, columns);
    weights.prefetch(position, head, 1);
  }
};

// `fold_rows` for a reader with heads. Each head's columns have vectors of their own.
template <class T, class Reader, class State>
JO_SHARED void fold_heads(Reader reader, Columns<T> columns, int64_t begin, int64_t end,
                          State* states) {
  for (; reader.head < reader.heads(); ++reader.head, reader.first_column += columns.width) {
    fold_rows(reader, columns, begin, end, states + reader.head * columns.vectors());
  }
}

// Longer sums go on in double.
template <class T>
inline constexpr int64_t kMostColumnsInLanes = 256 * kLanes<T>;

// The sum of `value(column)` over `width` columns, where `value` gives a vector from that column
// on.
template <class T, class Value>
JO_SHARED Accum<T> sum_columns(int64_t width, const Value& value) {
  constexpr int64_t kBlock = kMostColumnsInLanes<T>;
  double total = 0;
  for (int64_t first = 0; first < width; first += kBlock) {
    const int64_t size = lesser(kBlock, width - first);
    Sum<Vec<T>> block = fold_lanes<Sum<Vec<T>>, T>(
        size, kLanes<T>, [&](int64_t at) JO_INLINE { return value(first + at); });
    merge_packed_lanes<kLanes<T> / 2, T>(block, 1);
    if (width <= kBlock) return block.value[0];
    total += block.value[0];
  }
  return static_cast<Accum<T>>(total);
}

}  // namespace jagged::cpu
