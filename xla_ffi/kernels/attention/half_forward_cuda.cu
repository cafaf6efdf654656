#include "kernels/attention/halves_cuda.cuh"

namespace jagged::cuda {
namespace {

// Keys and values take turns in a ring, so each tile has a whole round to load.
template <class T, int kWidth>
struct Shared {
  HalfTile<T, kWidth> queries, ring[3];
  Route route;
  RunTotals<T> totals;
};

// The online softmax of a thread's two queries.
struct RunningSoftmax {
  float peaks[2] = {lowest_peak<float>(), lowest_peak<float>()};
  double totals[2] = {};  // Of the thread's own keys.

  // Turns scores into weights, and rescales the sums of earlier keys to match.
  template <class T, int kWidth>
  JO_DEVICE void weigh(Scores<T>& scores, WarpSums<T, kWidth>& sums) {
    float tops[2] = {peaks[0], peaks[1]}, added[2] = {}, shrinks[2];
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      tops[scores.side(i)] = fmaxf(tops[scores.side(i)], scores[i]);
    }
    JO_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float top = across_row(tops[side], [](float a, float b) { return fmaxf(a, b); });
      shrinks[side] = power_of_two((peaks[side] - top) * kLog2E);
      peaks[side] = top;
    }
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      scores[i] = power_of_two((scores[i] - peaks[scores.side(i)]) * kLog2E);
      added[scores.side(i)] += scores[i];
    }
    JO_UNROLL
    for (int side = 0; side < 2; ++side) totals[side] = totals[side] * shrinks[side] + added[side];
    JO_UNROLL
    for (int i = 0; i < sums.kCount; ++i) sums[i] *= shrinks[sums.side(i)];
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth == 64 ? 3 : 2)
    attend_halves(Attention args, AttentionGrid grid) {
  const AttentionJob job(args, grid, true);
  if (job.first >= job.segment.queries()) return;
  auto& shared = *dynamic_shared<Shared<T, kWidth>>();
  const int first = static_cast<int>(job.first);
  const auto keys = all_keys<T>(job, args.k), values = all_keys<T>(job, args.v);
  const OwnLines<true> own(job);
  const Sight sight(own);
  if (threadIdx.x == 0) {
    shared.route = Route::of(own, job.part);
    shared.totals = job.totals<T, kWidth>(grid.totals[0], args.out, true, own.count());
  }
  __syncthreads();
  const auto& walk = shared.route.walk;
  if (walk.count == 0) return;
  shared.queries.template fill<kThreads>(all_queries<T>(job, args.q), first);
  shared.ring[0].template fill<kThreads>(keys, walk[0]);
  commit_copies();
  shared.ring[1].template fill<kThreads>(values, walk[0]);
  commit_copies();

  const auto scale = static_cast<float>(args.scale);
  WarpSums<T, kWidth> sums;
  RunningSoftmax softmax;
  float peaks_of_totals[2] = {};
  JO_NO_UNROLL
  for (int tile = 0, turn = 0; tile < walk.count; ++tile, turn = (turn + 2) % 3) {
    auto &key_tile = shared.ring[turn], &value_tile = shared.ring[(turn + 1) % 3];
    const bool has_next = tile + 1 < walk.count, is_masked = shared.route.is_masked(walk[tile]);
    wait_for_copies<1>();
    __syncthreads();
    if (has_next) shared.ring[(turn + 2) % 3].template fill<kThreads>(keys, walk[tile + 1]);
    commit_copies();
    Scores<T> scores;
    scores.add_dots(shared.queries, key_tile);

    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) scores[i] = scaled_score(scores[i], scale);
    if (args.silu) {
      JO_UNROLL
      for (int i = 0; i < scores.kCount; ++i) scores[i] *= quick_sigmoid(scores[i]);
    }
    if (is_masked) {
      const float hidden = args.silu ? 0 : lowest<float>();
      sight.mask(walk[tile], [&](int i) { scores[i] = hidden; });
    }
    if (!args.silu) softmax.weigh(scores, sums);
    // What rounding takes from the weights follows apart, so the result is still rounded only once.
    Held<T> weights, rests;
    JO_UNROLL
    for (int i = 0; i < scores.kCount; i += 2) {
      weights.set(i, scores[i], scores[i + 1]);
      rests.set(i, scores[i] - weights[i], scores[i + 1] - weights[i + 1]);
    }

    wait_for_copies<1>();
    if (__syncthreads_or(is_masked && has_own_non_finite(value_tile))) {
      take_out_non_finite(sums, weights, value_tile, sight.of_tile(walk[tile]));
    }
    if (has_next) key_tile.template fill<kThreads>(values, walk[tile + 1]);
    commit_copies();
    sums.add_lines(value_tile, weights, rests);

    if (walk.ends_run(tile)) {
      const float shrinks[] = {power_of_two((peaks_of_totals[0] - softmax.peaks[0]) * kLog2E),
                               power_of_two((peaks_of_totals[1] - softmax.peaks[1]) * kLog2E)};
      RunTotals<T>(shared.totals).take(sums, walk, tile, [&](int i) {
        return shrinks[sums.side(i)];
      });
      peaks_of_totals[0] = softmax.peaks[0];
      peaks_of_totals[1] = softmax.peaks[1];
    }
  }

  const Heads<float> norms = job.results<float>(args.norms);
  float factors[2];
  JO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const float total = across_row(static_cast<float>(softmax.totals[side]));
    const float inverse = total == 0 ? 0 : 1 / total;
    factors[side] = args.silu ? 1 : inverse;
    const int query = first + sums.row(2 * side);
    if (lane_index() % 4 == 0 && query < job.segment.queries()) {
      norms(query)[0] = args.silu ? 0 : softmax.peaks[side];
      norms(query)[1] = inverse;
    }
  }
  JO_UNROLL
  for (int i = 0; i < sums.kCount; ++i) sums[i] *= factors[sums.side(i)];
  shared.queries.template write<kThreads>(sums, all_queries(job, job.results<T>(args.out)), first);
}

}  // namespace

void attend_in_warps(Stream& stream, const Attention& args, const Pass& pass) {
  dispatch_halves(args, [&]<class T, int kWidth>(T, std::integral_constant<int, kWidth>) {
    pass.launch<T, Shared<T, kWidth>>(stream, attend_halves<T, kWidth>, args, kSide, kWidth,
                                      kThreads);
  });
}

}  // namespace jagged::cuda
