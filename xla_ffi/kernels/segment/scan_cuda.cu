// Scans within segments. A first sweep reads only what is open at each tile's end, a chain carries
// that into the next tiles, and a second sweep writes the rows.
#include "kernels/segment/signatures.h"
#include "kernels/shared/tiles_cuda.cuh"

namespace jagged::cuda {
namespace {

// A `Rule` is a reader with a `State`, the `result(state)` that a row gets, and whether that state
// is `exclusive` of the row itself.
template <class T>
struct CumsumRule : RowReader<T> {
  using State = Sum<Accum<T>>;
  bool exclusive;

  JO_DEVICE Accum<T> result(const State& state) const { return state.value; }
};

template <class T>
struct RecurrenceRule {
  using Element = T;
  static constexpr bool exclusive = true;
  RowReader<T> terms, factors;
  T start;

  // A term of 0 is no term at all, even before an infinite factor.
  struct State : Affine<T> {
    JO_DEVICE void merge(const Affine<T>& later) {
      const bool had_term = this->term != 0;
      Affine<T>::merge(later);
      if (!had_term) this->term = later.term;
    }
    JO_DEVICE void push(const Affine<T>& row) { merge(row); }
  };

  template <int kCount>
  struct Values {
    Pack<T, kCount> factors, terms;
    JO_DEVICE Affine<T> operator[](int i) const { return {factors[i], terms[i]}; }
  };

  template <int kCount>
  JO_DEVICE Values<kCount> read(int64_t row, int64_t column) const {
    return {factors.template read<kCount>(row, column), terms.template read<kCount>(row, column)};
  }

  JO_DEVICE T result(const State& state) const { return start == 0 ? state.term : state(start); }
};

template <class State>
struct KeepEntering {
  State* states;  // [tile, column]
  int64_t width;

  JO_DEVICE void operator()(int64_t tile, int64_t column, const States<State, 1>& earlier) const {
    states[tile * width + column] = earlier[0];
  }
};

// Writes the walker's rows. `earlier` is kept apart, so that small terms are not lost against it.
template <int kCount, class Rule, class Open>
JO_DEVICE void write_run(const Ordering& ordering, const Rule& rule, const Walker& walker,
                         Open earlier, int64_t next, typename Rule::Element* out, int64_t width) {
  using Result = Pack<typename Rule::Element, kCount>;
  const int64_t first = ordering.offsets[0], last = ordering.offsets[ordering.segments()];
  const int64_t end = lesser(walker.end, ordering.positions);
  for (int64_t position = walker.begin; position < end;) {
    if (position < first || position >= last) {
      store(out + ordering.row(position++) * width + walker.column, Result{});
      continue;
    }
    const Segment segment = Segment::at(ordering.offsets, position, next);
    if (segment.first == position) earlier = {};
    Open within{};
    const auto write_row = [&](int64_t row, const auto& values) {
      const Open without = within;
      within.push(values);
      const Open states = earlier.then(rule.exclusive ? Open(without) : Open(within));
      Result result;
      JO_UNROLL
      for (int i = 0; i < kCount; ++i) result.set(i, rule.result(states[i]));
      store(out + row * width + walker.column, result);
    };
    walk<kCount>(ordering, rule, position, lesser(segment.last, end), walker.column, write_row);
    position = segment.last;
    next = segment.number + 1;
  }
}

// The first sweep has no `out`.
template <int kCount, class Rule, class State = typename Rule::State>
__global__ void __launch_bounds__(kBlockThreads, 2)
    sweep(Ordering ordering, Tiling tiling, Rule rule, OpenTiles<State> open_tiles,
          const State* entering, typename Rule::Element* out) {
  using Open = States<State, kCount>;
  __shared__ Uninitialized<Open, kBlockThreads> opens;
  __shared__ int64_t open_segments[kBlockThreads];
  const Index& offsets = ordering.offsets;
  const Walker walker(tiling, blockIdx.x, kCount);
  const int64_t cut = out ? walker.end : walker.tile_end;
  Segment open{0, walker.begin, 0};
  Open states{};
  if (walker.has_columns && cut > offsets[0] && cut < offsets[ordering.segments()]) {
    open = Segment::at(offsets, cut);
    walk<kCount>(ordering, rule, greater(walker.begin, open.first), walker.end, walker.column,
                 [&](int64_t, const auto& values) { states.push(values); });
  }
  open_segments[threadIdx.x] = open.number;
  const int64_t open_since = lesser(open.first, walker.begin);
  merge_open_runs(&opens[0], states, tiling.lanes,
                  walker.index - walker.holder_of(open_since, tiling));
  if (!walker.has_columns) return;
  if (!out) {
    if (walker.index < tiling.walkers - 1) return;
    return open_tiles.set(tiling, walker, opens[threadIdx.x], open_since);
  }

  Open earlier{};
  int64_t segment = 0;
  if (walker.begin > offsets[0] && walker.begin < offsets[ordering.segments()]) {
    segment = walker.index > 0 ? open_segments[threadIdx.x - tiling.lanes]
                               : Segment::at(offsets, walker.begin).number;
    if (offsets[segment] < walker.tile_begin) {
      const State* carried = entering + walker.tile * tiling.width + walker.column;
      JO_UNROLL
      for (int i = 0; i < kCount; ++i) earlier.of[i] = carried[i];
    }
    if (walker.index > 0) earlier = earlier.then(opens[threadIdx.x - tiling.lanes]);
  }
  write_run<kCount>(ordering, rule, walker, earlier, segment, out, tiling.width);
}

template <class Rule>
void scan(Stream& stream, const Grouping& grouping, const Rule& rule, const Matrix& out,
          bool reverse) {
  using State = typename Rule::State;
  Ordering ordering = group(stream, grouping);
  if (out.width == 0 || out.rows == 0) return;
  if (reverse) ordering = mirror(stream, ordering);
  constexpr int kCount = kColumnsAtOnce<State, Rule>;
  const bool packs = out.width % kCount == 0;
  const Tiling tiling(ordering.positions, out.width, packs ? kCount : 1);
  const OpenTiles<State> open(stream, tiling);
  State* entering = stream.scratch<State>(tiling.tiles * out.width);
  const auto kernel = packs ? sweep<kCount, Rule> : sweep<1, Rule>;
  if (tiling.tiles > 1) {
    stream.launch(kernel, {tiling.blocks()}, ordering, tiling, rule, open, nullptr, nullptr);
    chain_tiles(stream, tiling, open, KeepEntering<State>{entering, out.width});
  }
  stream.launch(kernel, {tiling.blocks()}, ordering, tiling, rule, open, entering,
                out.as<typename Rule::Element>());
}

}  // namespace

JO_CUDA_KERNEL(segment_cumsum_v1) {
  const SegmentCumsum args(call);
  dispatch_number(args.out.dtype, [&]<class T>(T) {
    const CumsumRule<T> rule{RowReader<T>(args.terms), args.exclusive};
    scan(stream, args.grouping, rule, args.out, args.reverse);
  });
}

JO_CUDA_KERNEL(segment_recurrence_v1) {
  const SegmentRecurrence args(call);
  const auto run = [&]<class T>(T start) {
    const RecurrenceRule<T> rule{RowReader<T>(args.terms), RowReader<T>(args.factors), start};
    scan(stream, args.grouping, rule, args.out, args.reverse);
  };
  args.out.dtype == DType::kFloat32 ? run(static_cast<float>(args.start)) : run(args.start);
}

}  // namespace jagged::cuda
