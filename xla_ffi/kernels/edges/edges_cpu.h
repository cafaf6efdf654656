// What the CPU's edge kernels share: checking an edge list, sorting it into CSR form by target, and
// traversing it in that order.
#pragma once

#include "kernels/edges/signatures.h"
#include "kernels/shared/packed_cpu.h"

namespace jagged::cpu {

inline constexpr int64_t kEdgesAhead = 20;

// Throws for the first bad edge. Returns whether any edge's source is out of range, which makes
// that edge slack.
bool validate_edges(Pool& pool, const EdgeEnds& ends);

// The live edges in CSR form, with a row for each target.
struct Edges {
  Ordering ordering;  // Its `order` holds edge numbers.
  Index sources;      // The CSR column indices: the source at each position.
  ScratchIndex sources_storage;
};

Edges group_edges(Pool& pool, const EdgeEnds& ends);

// Traverses the edges in CSR order, for a result `out` with one row for each edge. The rows of
// slack edges are cleared. Threads take equal ranges of positions, and call `task(for_each)` on
// each. `for_each(visit, prefetch_edge)` then calls `visit(source, target, edge)` for every edge in
// the range, and `prefetch_edge(source, edge)` for one that is a few positions ahead.
template <class Task>
void for_sorted_edges(Pool& pool, const Edges& edges, const Matrix& out, int64_t cost,
                      const Task& task) {
  const Index offsets = edges.ordering.offsets, order = edges.ordering.order,
              sources = edges.sources;
  const int64_t live = offsets[offsets.size - 1], row_bytes = out.row_bytes();
  if (live < out.rows) fill_rows(pool, out, 0, out.rows, {});
  parallel_for(pool, live, grain_for(cost), [&](int64_t begin, int64_t end) {
    task([=, rows = out.as<char>()](const auto& visit, const auto& prefetch_edge) JO_INLINE {
      const auto edge = [&](int64_t position)
                            JO_INLINE { return order.data ? order[position] : position; };
      for (int64_t target = last_start_at_or_before(offsets, begin), position = begin;
           position < end; ++target) {
        for (const int64_t stop = min(end, offsets[target + 1]); position < stop; ++position) {
          const int64_t ahead = min(position + kEdgesAhead, live - 1);
          prefetch_edge(sources[ahead], edge(ahead));
          prefetch_element(rows, edge(ahead) * row_bytes, 1);
          visit(sources[position], target, edge(position));
        }
      }
    });
  });
}

// Adds `count` rows into the first by pairwise summation, in the order in which the pieces of a
// long segment are merged.
template <class A>
void add_pairwise(A* rows, int64_t count, int64_t width) {
  for (int64_t step = 1; step < count; step *= 2) {
    for (int64_t row = 0; row + step < count; row += 2 * step) {
      A* const sums = rows + row * width;
      for (int64_t i = 0; i < width; ++i) sums[i] += sums[step * width + i];
    }
  }
}

// out[p] = ends[order[p]], or -1 where that is out of range.
void gather_ends(Pool& pool, const Grouping& ends, const Index& order, const Index& out);

// A table with contiguous rows, and a list of indices into it. Complex numbers are viewed as pairs
// of reals.
struct IndexedRows {
  Matrix table;
  Index rows;

  // If the table has a column stride, the rows that `ids` name are copied to a packed table, and
  // ids out of range become -1. The same loops then run on either, so strides change no bit of a
  // result.
  IndexedRows(Pool& pool, const Matrix& table, const Index& ids);

 private:
  Scratch<char> table_storage_;
  ScratchIndex rows_storage_;
};

}  // namespace jagged::cpu
