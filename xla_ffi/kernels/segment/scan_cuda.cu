// Scans within segments. Slack gets 0.
#include "kernels/segment/signatures.h"
#include "kernels/shared/sweep_cuda.cuh"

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
struct RecurrenceRule : PairReader<T, Affine<T>> {
  static constexpr bool exclusive = true;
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

  JO_DEVICE T result(const State& state) const { return start == 0 ? state.term : state(start); }
};

template <int kCount, class Rule, class State = typename Rule::State>
__global__ void __launch_bounds__(kBlockThreads, (kSweepBlocks<State, Rule>))
    scan_kernel(const JO_CONSTANT Sweep sweep, const JO_CONSTANT Rule rule,
                Pointer<typename Rule::Element> out) {
  using Open = States<State, kCount>;
  const Tiling& tiling = sweep.tiling;
  const Starts starts = checked_starts(sweep);
  const Chunk& chunk = Chunk::of_block(sweep, starts);
  SweptTile<kCount, State, Rule> tile(sweep.ordering, tiling, rule);
  chunk.clear_slack(tile, out);
  Open before_tile{};
  if (const int own = sweep.chunk(); chunk.first_chunk < own) {
    before_tile = sweep.merged_tails(tile, chunk.first_chunk, own);
  }

  JO_NO_UNROLL
  for (int64_t begin = chunk.begin, next = chunk.first_segment; begin < chunk.end;
       begin += tiling.rows) {
    const int64_t first_segment = next, end = lesser(begin + tiling.rows, chunk.end);
    tile.start_loading(begin, end);
    next = tile.label(starts, first_segment, begin, end);
    tile.finish_loading();

    const int run_begin = tile.run_begin(), run_end = tile.run_end();
    tile.merge_tails(tile.tail_begin(first_segment));
    // Earlier rows are kept apart, so that small terms are not lost against them.
    Open earlier = tile.has_columns() ? tile.open_after(tile.walker - 1, before_tile) : Open{};
    Open within{};
    before_tile = tile.open_after(tiling.walkers - 1, before_tile);
    JO_NO_UNROLL
    for (int i = run_begin; i < run_end; ++i) {
      const Open without = within;
      within.push(tile.values(i));
      const Open states = earlier.then(rule.exclusive ? Open(without) : Open(within));
      Pack<typename Rule::Element, kCount> result;
      JO_UNROLL
      for (int j = 0; j < kCount; ++j) result.set(j, rule.result(states[j]));
      tile.set_result(i, result);
      if (tile.label_of(i) >= first_segment) earlier = within = {};
    }
    tile.write_results(begin, afresh(out));
  }
}

template <class Rule>
void scan(Stream& stream, const Grouping& grouping, const Rule& rule, const Matrix& out,
          bool reverse) {
  using State = typename Rule::State;
  Ordering ordering = group(stream, grouping);
  ordering.mirrored = reverse;
  dispatch_columns<State, Rule>(out.width, 0, [&]<int kCount>(std::integral_constant<int, kCount>) {
    const Sweep sweep =
        begin_sweep<kCount, State>(stream, ordering, rule, out.width, Yield::kRunningRows);
    stream.launch(scan_kernel<kCount, Rule>, sweep.grid(), sweep, rule,
                  out.pointer<typename Rule::Element>());
  });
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
    const RecurrenceRule<T> rule{{args.factors, args.terms}, start};
    scan(stream, args.grouping, rule, args.out, args.reverse);
  };
  args.out.dtype == DType::kFloat32 ? run(static_cast<float>(args.start)) : run(args.start);
}

}  // namespace jagged::cuda
