#pragma once

#include "kernels/edges/signatures.h"
#include "kernels/shared/packed_cpu.h"

namespace jagged::cpu {

inline constexpr int64_t kEdgesAhead = 8;

// Asks for every other line of a row, which need not be inside the array. The processor fetches the
// rest by itself, and asking for all is up to a third slower.
template <class T>
JO_SHARED void prefetch_row(const T* array, int64_t element, int64_t bytes) {
#pragma GCC unroll 4
  for (int64_t at = 0; at < bytes; at += 2 * kCacheLine) {
    prefetch_element(array, element + at / int64_t{sizeof(T)}, 1);
  }
}

// Throws for the first bad edge. Returns whether any is slack by its source alone.
bool validate_edges(Pool& pool, const EdgeEnds& ends);

// The live edges, in order of their targets.
struct Edges {
  Ordering ordering;  // Its rows are edges.
  Index sources;      // By position.
  ScratchIndex own_sources;
};

Edges group_edges(Pool& pool, const EdgeEnds& ends);

// For a result `out` with a row for each edge, of which it clears those that are not live. Calls
// `task(for_each)` for parts of the rest, where `for_each(visit, foresee)` calls
// `visit(source, target, edge)` for each in turn, and `foresee(source, edge)` for one that is to
// come.
template <class Task>
void for_sorted_edges(Pool& pool, const Edges& edges, const Matrix& out, int64_t cost,
                      const Task& task) {
  const Index offsets = edges.ordering.offsets, order = edges.ordering.order,
              sources = edges.sources;
  const int64_t live = offsets[offsets.size - 1], row_bytes = out.row_bytes();
  if (live < out.rows) fill_rows(pool, out, 0, out.rows, {});
  parallel_for(pool, live, grain_for(cost), [&](int64_t begin, int64_t end) {
    task([=, rows = out.as<char>()](const auto& visit, const auto& foresee) JO_INLINE {
      const auto edge = [&](int64_t position)
                            JO_INLINE { return order.data ? order[position] : position; };
      for (int64_t target = last_start_at_or_before(offsets, begin), position = begin;
           position < end; ++target) {
        for (const int64_t stop = lesser(end, offsets[target + 1]); position < stop; ++position) {
          const int64_t ahead = lesser(position + kEdgesAhead, live - 1);
          foresee(sources[ahead], edge(ahead));
          prefetch_element(rows, edge(ahead) * row_bytes, 1);
          visit(sources[position], target, edge(position));
        }
      }
    });
  });
}

// Adds up `count` rows into the first, as the pieces of a long segment are merged.
template <class A>
void add_pairwise(A* rows, int64_t count, int64_t width) {
  for (int64_t step = 1; step < count; step *= 2) {
    for (int64_t row = 0; row + step < count; row += 2 * step) {
      A* const own = rows + row * width;
      for (int64_t i = 0; i < width; ++i) own[i] += own[step * width + i];
    }
  }
}

// Writes the end of each edge that `order` names, or -1 for one that is out of range.
void gather_ends(Pool& pool, const Grouping& ends, const Index& order, const Index& out);

// A table whose rows are packed, and the row of it for each of some ids. Complex numbers are reals.
struct Lookup {
  Matrix table;
  Index rows;

  // If the table's rows are not packed, those that `ids` name are copied, and the rest of `ids`
  // become -1. So strides change no bit of a result.
  Lookup(Pool& pool, const Matrix& table, const Index& ids);

 private:
  Scratch<char> own_table_;
  ScratchIndex own_rows_;
};

}  // namespace jagged::cpu
