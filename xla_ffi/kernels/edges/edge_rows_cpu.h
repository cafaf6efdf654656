// What contract_rectified and contract_filter share on the CPU. Both compute a row g[e, :] for each
// live edge, a few rows at a time, and use it in one of these ways:
//
//   sum_edge_rows       out[s, :] = sum of g[e, :] over the edges into s    runs of targets
//   write_edge_rows     out[e, :] = g[e, :], or g[e, :] @ projection.T      ranges of edges
//   sum_outer_products  out = rows.T @ g                                    ranges, then a sum
//
// The last column says how threads divide the work. Each task makes a `Maker` from the shared
// `call`. That has `write<kAdds>(source, target, edge, out)`, which may write whole vectors, and
// `prefetch_source`, `prefetch_target` and `prefetch_edge`, which take any number. It may also have
// a `plain()` form, which sums a run of edges in registers.
#pragma once

#include <algorithm>

#include "kernels/edges/wide_rows_cpu.h"
#include "kernels/matmul/tiles_cpu.h"

namespace jagged::cpu {

template <class A>
JO_HOST_DEVICE void write_wide_row(const Matrix& out, int64_t number, const A* row) {
  write_row(out.as<char>() + number * out.row_bytes(), out.dtype, row, out.width);
}

// A maker may write one vector that starts in the last column.
template <class A>
int64_t room_for_row(int64_t width) {
  return whole_vectors<A>(width) + kLanes<A>;
}

template <class A, class Maker, class Call>
class EdgeRowSums final : public SegmentPass {
 public:
  EdgeRowSums(const Call& call, const Edges& edges, bool is_reversed, const Matrix& out)
      : call_(call),
        edges_(edges),
        is_reversed_(is_reversed),
        out_(out),
        room_(room_for_row<A>(out.width)) {}

  void reserve(int64_t slots) override { slots_ = Scratch<A>(slots * room_); }

  void run_short(int64_t first, int64_t last) override {
    const Maker maker(call_);
    const Scratch<A> sums(room_);
    for (int64_t segment = first; segment < last; ++segment) {
      const int64_t begin = edges_.ordering.offsets[segment];
      const int64_t end = edges_.ordering.offsets[segment + 1];
      if (end - begin > kPieceRows) continue;
      sum(maker, segment, begin, end, sums.data());
      write_wide_row(out_, segment, sums.data());
    }
  }

  void fold(const Piece& piece) override {
    sum(Maker(call_), piece.segment, piece.begin, piece.end, &slots_[piece.slot * room_]);
  }

  void merge(const LongSegment& segment) override {
    A* const sums = &slots_[segment.first * room_];
    add_pairwise(sums, segment.pieces, room_);
    write_wide_row(out_, segment.segment, sums);
  }

  bool writes_rows() const override { return false; }
  void map_rows(const Piece&) override {}

 private:
  __attribute__((noinline)) void sum(const Maker& maker, int64_t segment, int64_t begin,
                                     int64_t end, A* sums) const {
    if constexpr (requires { maker.plain(); }) {
      if (maker.plain()) return maker.plain()->sum(edges_, is_reversed_, segment, begin, end, sums);
    }
    const Index others = edges_.sources;
    const Ordering& ordering = edges_.ordering;
    for (int64_t at = 0; at < room_; at += kLanes<A>) store(sums + at, Vec<A>{});
    for (int64_t position = begin; position < end; ++position) {
      const int64_t ahead = min(position + kEdgesAhead, others.size - 1), other = others[position];
      is_reversed_ ? maker.prefetch_target(others[ahead]) : maker.prefetch_source(others[ahead]);
      maker.prefetch_edge(ordering.row(ahead));
      maker.template write<true>(is_reversed_ ? segment : other, is_reversed_ ? other : segment,
                                 ordering.row(position), sums);
    }
  }

  const Call& call_;
  const Edges& edges_;
  const bool is_reversed_;
  const Matrix out_;
  const int64_t room_;
  Scratch<A> slots_;
};

// If `is_reversed`, the sums are by source.
template <class A, class Maker, class Call>
void sum_edge_rows(Pool& pool, const Call& call, const EdgeEnds& ends, bool is_reversed,
                   const Matrix& out) {
  const Edges edges = group_edges(pool, is_reversed ? EdgeEnds{ends.target, ends.source} : ends);
  run_pass(pool, edges.ordering, 2 * whole_vectors<A>(out.width) * sizeof(A),
           std::make_unique<EdgeRowSums<A, Maker, Call>>(call, edges, is_reversed, out));
}

// A whole number of the matrix product's strips, whose rows fit in L1.
inline constexpr int64_t kTileEdges = 4 * kTileRows;

// Computes g for the edges begin:end in tiles, and calls `take(first edge, count, rows)` for each.
// The rows are `whole_vectors(width)` apart, and those of slack edges are zeros. The edges must
// have been validated.
template <class A, class Maker, class Call>
__attribute__((noinline)) void for_each_tile(const Call& call, const EdgeEnds ends, int64_t width,
                                             int64_t begin, int64_t end,
                                             Callback<int64_t, int64_t, const A*> take) {
  const Maker maker(call);
  const Index sources = ends.source.array, targets = ends.target.array;
  const int64_t step = whole_vectors<A>(width);
  const Scratch<A> tile(kTileEdges * step + kLanes<A>);
  std::fill_n(tile.data(), kTileEdges * step + kLanes<A>, 0);
  for (int64_t first = begin; first < end; first += kTileEdges) {
    const int64_t count = min(kTileEdges, end - first);
    for (int64_t i = 0, edge = first; i < count; ++i, ++edge) {
      if (ends.is_slack(edge)) {
        std::fill_n(&tile[i * step], step, 0);
        continue;
      }
      const int64_t ahead = min(edge + kEdgesAhead, sources.size - 1);
      maker.prefetch_source(sources[ahead]), maker.prefetch_target(targets[ahead]);
      maker.template write<false>(sources[edge], targets[edge], edge, &tile[i * step]);
    }
    take(first, count, tile.data());
  }
}

// The same for all edges, on every thread.
template <class A, class Maker, class Call>
void for_all_tiles(Pool& pool, const Call& call, const EdgeEnds& ends, int64_t width,
                   Callback<int64_t, int64_t, const A*> take) {
  const int64_t tiles = grain_for(kTileEdges * whole_vectors<A>(width) * sizeof(A));
  parallel_for(pool, ends.count(), tiles * kTileEdges, [&](int64_t begin, int64_t end) {
    for_each_tile<A, Maker>(call, ends, width, begin, end, take);
  });
}

// `projection` may be absent. If it is given, `out` must have the type A.
template <class A, class Maker, class Call>
void write_edge_rows(Pool& pool, const Call& call, const EdgeEnds& ends, const Matrix& projection,
                     const Matrix& out) {
  const int64_t width = projection.width ? projection.width : out.width;
  const int64_t step = whole_vectors<A>(width);
  if (!projection.width) {
    const bool streams = bytes_of(out.dtype) == sizeof(A) &&
                         is_whole_lines(out.data, out.row_bytes()) &&
                         out.rows * out.row_bytes() >= kMinStreamedBytes;
    return for_all_tiles<A, Maker>(
        pool, call, ends, width, [&](int64_t first, int64_t count, const A* tile) {
          if (streams) {
            return stream_lines(out.as<char>() + first * out.row_bytes(),
                                reinterpret_cast<const char*>(tile), count * out.row_bytes());
          }
          for (int64_t i = 0; i < count; ++i) write_wide_row(out, first + i, tile + i * step);
        });
  }
  const int64_t depth = out.width, depth_step = whole_vectors<A>(depth);
  const Scratch<A> transposed(width * depth_step);
  std::fill_n(transposed.data(), width * depth_step, 0);
  const WideRows<A> rows(projection, width);
  for (int64_t k = 0; k < depth; ++k) {
    const A* const row = rows[k];
    for (int64_t d = 0; d < width; ++d) transposed[d * depth_step + k] = row[d];
  }
  for_all_tiles<A, Maker>(
      pool, call, ends, width, [&](int64_t first, int64_t count, const A* tile) {
        const Rows<A> to{out.as<A>() + first * depth, depth};
        // Blocks of columns are summed apart, which bounds the rounding error.
        for (int64_t d = 0; d < width; d += kPieceRows) {
          multiply_tiles<A>({count, depth, min(kPieceRows, width - d)}, {tile + d, step, 1},
                            {&transposed[d * depth_step], depth_step}, to, d ? to : Rows<A>{});
        }
        // A row of zeros is not enough, as the projection may be infinite.
        for (int64_t i = 0; i < count; ++i) {
          if (ends.is_slack(first + i)) std::fill_n(to[i], depth, 0);
        }
      });
}

// The division into parts depends only on the shapes, so that results do not depend on the threads.
// Each part moves its sums to float64 totals every few tiles. `out` must have the type A.
template <class A, class Maker, class Call>
void sum_outer_products(Pool& pool, const Call& call, const EdgeEnds& ends, const Matrix& rows,
                        const Matrix& out) {
  constexpr int64_t kRunEdges = 20 * kTileEdges;
  const int64_t count = ends.count(), depth = out.rows;
  const int64_t step = whole_vectors<A>(out.width), size = depth * step;
  const int64_t part_edges = ceil_div(max(ceil_div(count, 32), 16 * depth), kRunEdges) * kRunEdges;
  const int64_t parts = ceil_div(count, part_edges);
  const Scratch<double> totals(parts * size);
  parallel_for(pool, count, part_edges, [&](int64_t begin, int64_t end) {
    double* const part_totals = &totals[begin / part_edges * size];
    std::fill_n(part_totals, size, 0);
    const WideRows<A> wide(rows, depth);
    const Scratch<A> factors(kTileEdges * depth), storage(size);
    const Rows<A> sums{storage.data(), step};
    for_each_tile<A, Maker>(
        call, ends, out.width, begin, end, [&](int64_t first, int64_t edges, const A* tile) {
          for (int64_t i = 0; i < edges; ++i) {
            A* const to = &factors[i * depth];
            ends.is_slack(first + i) ? set_bytes(to, 0, depth * sizeof(A))
                                     : copy_bytes(to, wide[first + i], depth * sizeof(A));
          }
          multiply_tiles<A>({depth, step, edges}, {factors.data(), 1, depth}, {tile, step}, sums,
                            first % kRunEdges ? sums : Rows<A>{});
          if (first + edges < end && (first + edges) % kRunEdges) return;
          for (int64_t i = 0; i < size; ++i) part_totals[i] += storage[i];
        });
  });
  add_pairwise(totals.data(), parts, size);
  for (int64_t k = 0; k < depth; ++k) {
    std::copy_n(&totals[k * step], out.width, out.as<A>() + k * out.width);
  }
}

}  // namespace jagged::cpu
