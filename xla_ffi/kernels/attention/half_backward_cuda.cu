// One pass gives the gradient of q and another those of k and v. Each works out the scores again,
// so that no two blocks add to one element.
#include "kernels/attention/halves_cuda.cuh"

namespace jagged::cuda {
namespace {

// What the first pass tells the second of each query.
struct alignas(16) Query {
  float peak, log2_inverse_total, mean;
};

struct Backward : AttentionBackward {
  Pointer<Query> about;  // [N, H]
};

// What is known of a segment's queries, for one head of k.
struct Queries {
  Query* first;
  HeadRows rows;

  static JO_DEVICE Queries of(const Backward& args, const AttentionJob& job) {
    const auto group = static_cast<unsigned>(args.group);
    return {args.about + job.segment.first_row * args.q.rows + job.head * group,
            {args.q.rows, 1, group}};
  }
  JO_DEVICE Query& operator[](int query) const { return in_global(first)[rows(query)]; }
};

// A block keeps a pair of tiles, and passes over pairs of the other side: (q, d_out) and (k, v).
template <class T, int kWidth>
struct Shared {
  struct Pair {
    HalfTile<T, kWidth> scored, weighed;
  } own, others[2];
  Query about[2][kSide];
  // Kept here to spare registers. The windows of the block's own side are of its gradients.
  Queries queries;
  Route route;
  int first_key;
  RunTotals<T> totals[2];
  Window<HeadRows> q, d_out;
  Window<EvenRows> k, v;
};

// Turns products into weights, and the weights' gradients into those of the scores.
template <class T, class About>
JO_DEVICE void weigh(const Backward& args, Scores<T>& scores, Scores<T>& d_scores,
                     const About& about_of) {
  const auto scale = static_cast<float>(args.scale);
  if (args.silu) {
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      const float score = scaled_score(scores[i], scale), gate = quick_sigmoid(score);
      scores[i] = score * gate;
      d_scores[i] *= gate + scores[i] * (1 - gate);
    }
  } else {
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      const Query about = about_of(i);
      scores[i] = power_of_two((scaled_score(scores[i], scale) - about.peak) * kLog2E +
                               about.log2_inverse_total);
      d_scores[i] = scores[i] * (d_scores[i] - about.mean);
    }
  }
}

template <class T>
JO_DEVICE Held<T> rounded(Scores<T>& scores) {
  Held<T> held;
  JO_UNROLL
  for (int i = 0; i < scores.kCount; i += 2) held.set(i, scores[i], scores[i + 1]);
  return held;
}

// The four threads that hold a row call this together.
template <class T, int kWidth>
JO_DEVICE float dot_of_lines(HalfTile<T, kWidth>& a, HalfTile<T, kWidth>& b, int line) {
  float sum = 0;
  JO_UNROLL
  for (int first = 0; first < kWidth; first += 32) {
    const int column = first + lane_index() % 4 * 8;
    const auto left = load<8>(a.at(line, column)), right = load<8>(b.at(line, column));
    JO_UNROLL
    for (int j = 0; j < 8; ++j) sum += left[j] * right[j];
  }
  return across_row(sum);
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, kWidth == 64 ? 3 : 2)
    differentiate_half_queries(Backward args, AttentionGrid grid) {
  const AttentionJob job(args, grid, true);
  if (job.first >= job.segment.queries()) return;
  auto& shared = *dynamic_shared<Shared<T, kWidth>>();
  const int first = static_cast<int>(job.first);
  const OwnLines<true> own(job);
  const Sight sight(own);
  if (threadIdx.x == 0) {
    shared.route = Route::of(own);
    shared.totals[0] = job.totals<T, kWidth>(grid.totals[0], args.d_q, true, own.count());
    shared.k = all_keys<T>(job, args.k);
    shared.v = all_keys<T>(job, args.v);
    shared.q = all_queries<T>(job, args.d_q);
  }
  __syncthreads();
  const auto& walk = shared.route.walk;
  const auto fill = [&](int tile) {
    shared.others[tile % 2].scored.template fill<kThreads>(shared.k, walk[tile]);
    shared.others[tile % 2].weighed.template fill<kThreads>(shared.v, walk[tile]);
    commit_copies();
  };
  auto& outs = shared.others[1].weighed;
  shared.own.scored.template fill<kThreads>(all_queries<T>(job, args.q), first);
  shared.own.weighed.template fill<kThreads>(all_queries<T>(job, args.d_out), first);
  if (!args.silu) outs.template fill<kThreads>(all_queries<T>(job, args.out), first);
  fill(0);

  WarpSums<T, kWidth> d_queries;
  Query about[2] = {};
  JO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const int query = first + d_queries.row(2 * side);
    if (query >= job.segment.queries()) continue;
    const float* norms = job.queries<float>(args.norms)(query);
    const int row = query / static_cast<int>(args.group);
    const float d_lse =
        args.d_lse_at<float>(job.segment.first_row + row, (job.head - row) * args.group + query);
    about[side] = {norms[0], log2f(norms[1]), -d_lse};
  }
  wait_for_copies();
  __syncthreads();
  JO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const int line = d_queries.row(2 * side);
    if (!args.silu) about[side].mean += dot_of_lines(outs, shared.own.weighed, line);
    if (lane_index() % 4 == 0 && first + line < job.segment.queries()) {
      Queries::of(args, job)[first + line] = about[side];
    }
  }

  JO_NO_UNROLL
  for (int tile = 0; tile < walk.count; ++tile) {
    auto& other = shared.others[tile % 2];
    const bool is_masked = shared.route.is_masked(walk[tile]);
    wait_for_copies();
    const bool leaks = __syncthreads_or(is_masked && has_own_non_finite(other.scored));
    Scores<T> scores, d_scores;
    scores.add_dots(shared.own.scored, other.scored);
    d_scores.add_dots(shared.own.weighed, other.weighed);
    if (tile + 1 < walk.count) fill(tile + 1);

    weigh(args, scores, d_scores, [&](int i) { return about[scores.side(i)]; });
    if (is_masked) sight.mask(walk[tile], [&](int i) { d_scores[i] = 0; });
    Held<T> factors = rounded(d_scores);
    if (leaks) take_out_non_finite(d_queries, factors, other.scored, sight.of_tile(walk[tile]));
    d_queries.add_lines(other.scored, factors);
    if (walk.ends_run(tile)) RunTotals<T>(shared.totals[0]).take(d_queries, walk, tile);
  }
  JO_UNROLL
  for (int i = 0; i < d_queries.kCount; ++i) d_queries[i] *= static_cast<float>(args.scale);
  shared.own.scored.template write<kThreads>(d_queries, shared.q, first);
}

// Here the scores have a row for each key.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    differentiate_half_keys(Backward args, AttentionGrid grid) {
  const AttentionJob job(args, grid, false);
  if (job.first >= job.segment.keys) return;
  auto& shared = *dynamic_shared<Shared<T, kWidth>>();
  const int first = static_cast<int>(job.first);
  const OwnLines<false> own(job);
  const Sight sight(own);
  const auto& walk = shared.route.walk;
  const auto fill = [&](int tile) {
    const int query = walk[tile], turn = tile % 2;
    shared.others[turn].scored.template fill<kThreads>(shared.q, query);
    shared.others[turn].weighed.template fill<kThreads>(shared.d_out, query);
    if (const int line = threadIdx.x; line < kSide) {
      copy_async<16>(&shared.about[turn][line], &shared.queries[query + line],
                     query + line < shared.q.rows);
    }
    commit_copies();
  };
  if (threadIdx.x == 0) {
    shared.queries = Queries::of(args, job);
    shared.first_key = first;
    shared.route = Route::of(own);
    shared.totals[0] = job.totals<T, kWidth>(grid.totals[0], args.d_k, false, own.count());
    shared.totals[1] = job.totals<T, kWidth>(grid.totals[1], args.d_v, false, own.count());
    shared.q = all_queries<T>(job, args.q);
    shared.d_out = all_queries<T>(job, args.d_out);
    shared.k = all_keys<T>(job, args.d_k);
    shared.v = all_keys<T>(job, args.d_v);
  }
  __syncthreads();
  if (walk.count > 0) {
    shared.own.scored.template fill<kThreads>(all_keys<T>(job, args.k), first);
    shared.own.weighed.template fill<kThreads>(all_keys<T>(job, args.v), first);
    fill(0);
  }

  WarpSums<T, kWidth> d_keys, d_values;
  JO_NO_UNROLL
  for (int tile = 0; tile < walk.count; ++tile) {
    auto& other = shared.others[tile % 2];
    const Query* about = shared.about[tile % 2];
    const bool is_masked = shared.route.is_masked(walk[tile]);
    wait_for_copies();
    const bool leaks = __syncthreads_or(
        is_masked && (has_own_non_finite(other.scored) || has_own_non_finite(other.weighed)));
    Scores<T> scores, d_scores;
    scores.add_dots(shared.own.scored, other.scored);
    d_scores.add_dots(shared.own.weighed, other.weighed);
    if (tile + 1 < walk.count) fill(tile + 1);

    weigh(args, scores, d_scores, [&](int i) { return about[scores.column(i)]; });
    if (is_masked) sight.mask(walk[tile], [&](int i) { scores[i] = d_scores[i] = 0; });
    Held<T> weights = rounded(scores), factors = rounded(d_scores);
    if (leaks) {
      const Sight::Bits sees = sight.of_tile(walk[tile]);
      take_out_non_finite(d_values, weights, other.weighed, sees);
      take_out_non_finite(d_keys, factors, other.scored, sees);
    }
    d_values.add_lines(other.weighed, weights);
    d_keys.add_lines(other.scored, factors);
    if (walk.ends_run(tile)) {
      RunTotals<T>(shared.totals[0]).take(d_keys, walk, tile);
      RunTotals<T>(shared.totals[1]).take(d_values, walk, tile);
    }
  }
  JO_UNROLL
  for (int i = 0; i < d_keys.kCount; ++i) d_keys[i] *= static_cast<float>(args.scale);
  shared.own.scored.template write<kThreads>(d_keys, shared.k, shared.first_key);
  shared.own.weighed.template write<kThreads>(d_values, shared.v, shared.first_key);
}

}  // namespace

void differentiate_in_warps(Stream& stream, const AttentionBackward& given, const Pass& by_queries,
                            const Pass& by_keys) {
  const Backward args{given, stream.scratch<Query>(given.q.count * given.q.rows)};
  dispatch_halves(args, [&]<class T, int kWidth>(T, std::integral_constant<int, kWidth>) {
    by_queries.launch<T, Shared<T, kWidth>>(stream, differentiate_half_queries<T, kWidth>, args,
                                            kSide, kWidth, kThreads);
    by_keys.launch<T, Shared<T, kWidth>>(stream, differentiate_half_keys<T, kWidth>, args, kSide,
                                         kWidth, kThreads);
  });
}

}  // namespace jagged::cuda
