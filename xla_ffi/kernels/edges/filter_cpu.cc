// contract_filter on the CPU. Let g[e, :] be the product of edge e's given factors (see filter.h).
// The result depends on the free factor:
//
//   b           out[s, :] = sum of g[e, :] over the edges into s
//   rows        out[e, :] = g[e, :], or g[e, :] @ projection.T
//   projection  out = rows.T @ g
//   weights     out[e, h] = sum of g[e, :] over head h
//
// edge_rows_cpu.h divides the work. A filter is computed for one edge at a time, and stays in L1.
#include "kernels/edges/filter.h"

#include "kernels/edges/edge_rows_cpu.h"
#include "kernels/edges/readers_cpu.h"

namespace jagged::cpu {
namespace {

using Args = ContractFilter;

template <class A>
struct FilterCall {
  const Args& args;
  Scratch<A> projection = args.has_filter() ? widened_copy<A>(args.projection) : Scratch<A>();
};

template <class A>
class Products {
 public:
  explicit Products(const FilterCall<A>& call) : Products(call.args, call.projection.data()) {}

  template <bool kAdds>
  JO_HOST_DEVICE void write(int64_t source, int64_t target, int64_t edge, A* out) const {
    const A *const a = a_[source], *const weights = weights_[edge];
    const int64_t heads = heads_, width = head_width_, filter_step = filter_step_;
    if constexpr (kAdds) {
      const A* const filter = filter_[edge];
      for (int64_t h = 0, first = 0; h < heads; ++h, first += width) {
        for_vectors([&, weight = weights[h]](int64_t at, int64_t count) JO_INLINE {
          const Vec<A> before = load(out + first + at);
          const Vec<A> after =
              before + load_part(a + first + at, count) *
                           (load_part(filter + h * filter_step + at, count) * weight);
          // The lanes past a head's end belong to the next head.
          const auto is_inside = lane_numbers<A>() < static_cast<A>(count);
          store(out + first + at, count == kLanes<A> ? after : is_inside ? after : before);
        });
      }
      return;
    }
    const A* const b = b_[target];
    const auto pair = [&](int64_t at, int64_t count)
                          JO_INLINE { return load_part(a + at, count) * load_part(b + at, count); };
    if (has_filter_) {
      const A* const filter = filter_[edge];
      for (int64_t h = 0, first = 0; h < heads; ++h, first += width) {
        for_vectors([&](int64_t at, int64_t count) JO_INLINE {
          store(out + first + at,
                pair(first + at, count) * load_part(filter + h * filter_step + at, count));
        });
      }
      return;
    }
    for (int64_t h = 0, first = 0; h < heads; ++h, first += width) {
      for_vectors([&, weight = weights[h], to = out + h * filter_step,
                   adds = h > 0 && filter_step == 0](int64_t at, int64_t count) JO_INLINE {
        const Vec<A> term = pair(first + at, count) * weight;
        store(to + at, adds ? load(to + at) + term : term);
      });
    }
  }

  JO_HOST_DEVICE void prefetch_source(int64_t source) const { a_.prefetch(source); }
  JO_HOST_DEVICE void prefetch_target(int64_t target) const { b_.prefetch(target); }
  JO_HOST_DEVICE void prefetch_edge(int64_t edge) const {
    filter_.rows.prefetch(edge), weights_.prefetch(edge);
  }

 private:
  Products(const Args& args, const A* projection)
      : has_filter_(args.has_filter()),
        heads_(args.weights.width || args.filter_width < args.a.width ? args.heads : 1),
        head_width_(args.a.width / heads_),
        filter_step_(args.filter_width < args.a.width ? 0 : head_width_),
        a_(args.a, args.a.width),
        b_(args.b, args.b.width),
        weights_(args.weights, heads_, 1),
        filter_(has_filter_ ? args.rows : Matrix{}, projection && args.projection.width, projection,
                has_filter_ ? args.filter_width : 0) {}

  // Calls `body(column, lanes)` for each vector of a head.
  template <class Body>
  JO_HOST_DEVICE void for_vectors(const Body& body) const {
    const int64_t width = head_width_;
    int64_t at = 0;
#pragma GCC unroll 2
    for (; at + kLanes<A> <= width; at += kLanes<A>) body(at, kLanes<A>);
    if (at < width) body(at, (width - at) & (kLanes<A> - 1));
  }

  const bool has_filter_;
  // Without weights or a shared filter, a row is one head.
  const int64_t heads_, head_width_, filter_step_;
  const WideRows<A> a_, b_, weights_;
  const ProjectedRows<A> filter_;
};

template <class A>
void contract(Pool& pool, const Args& args) {
  using Maker = Products<A>;
  const FilterCall<A> call{args};
  const Matrix& out = args.out;
  if (args.free == Args::kB) return sum_edge_rows<A, Maker>(pool, call, args.edges, false, out);
  if (args.free == Args::kRows) {
    return write_edge_rows<A, Maker>(pool, call, args.edges, args.projection, out);
  }
  if (args.free == Args::kProjection) {
    return sum_outer_products<A, Maker>(pool, call, args.edges, args.rows, out);
  }
  const int64_t heads = args.heads, width = args.a.width, step = whole_vectors<A>(width);
  for_all_tiles<A, Maker>(
      pool, call, args.edges, width, [&](int64_t first, int64_t count, const A* row) {
        for (int64_t edge = first; edge < first + count; ++edge, row += step) {
          write_sums_of_heads(heads, width / heads, out.as<A>() + edge * heads,
                              [&](int64_t at) JO_INLINE { return load(row + at); });
        }
      });
}

}  // namespace

JO_CPU_KERNEL(contract_filter_v1) {
  Args args(call);
  EdgeEnds& ends = args.edges;
  const bool is_strided = args.a.column_stride != 1;
  // Sums by target check the edges as they group them.
  if (!ends.are_prepared() && (args.free != Args::kB || args.is_zero || is_strided)) {
    validate_edges(pool, ends);
  }
  if (args.is_zero) return fill_rows(pool, args.out, 0, args.out.rows, {});
  const IndexedRows packed(pool, args.a, ends.source.array);
  if (is_strided) {
    args.a = packed.table;
    ends.source = ends.source.with_ids(packed.rows);
    ends.source.segments = packed.table.rows, ends.target.prepared = {};
  }
  args.sums == DType::kFloat64 ? contract<double>(pool, args) : contract<float>(pool, args);
}

}  // namespace jagged::cpu
