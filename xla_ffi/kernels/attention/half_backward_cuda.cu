// One pass gives the gradient of q and another those of k and v. Each works out the scores again,
// so that no two blocks add to one element.
#include "kernels/attention/halves_cuda.cuh"

namespace jagged::cuda {
namespace {

// What the first pass tells the second of each query.
struct alignas(16) Query {
  float peak, log2_inverse_total, mean;
  int seen;
};

struct Backward : AttentionBackward {
  Query* about;  // [N, H]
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
  // Kept here to spare registers.
  Queries queries;
  int first_to_see_all;
  Window<HeadRows> q, d_out;
  Window<EvenRows> d_k, d_v;
};

// Turns products into weights, and the weights' gradients into those of the scores.
template <class T, class About>
JO_DEVICE void weigh(const Backward& args, Scores<T>& scores, Scores<T>& d_scores, bool is_masked,
                     const About& about_and_key) {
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
      const Query about = about_and_key(i).first;
      scores[i] = power_of_two((scaled_score(scores[i], scale) - about.peak) * kLog2E +
                               about.log2_inverse_total);
      d_scores[i] = scores[i] * (d_scores[i] - about.mean);
    }
  }
  if (!is_masked) return;
  JO_UNROLL
  for (int i = 0; i < scores.kCount; ++i) {
    const auto [about, key] = about_and_key(i);
    if (key >= about.seen) scores[i] = d_scores[i] = 0;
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
  const auto keys = all_keys<T>(job, args.k), values = all_keys<T>(job, args.v);
  const auto fill = [&](int key) {
    shared.others[key / kSide % 2].scored.template fill<kThreads>(keys, key);
    shared.others[key / kSide % 2].weighed.template fill<kThreads>(values, key);
    commit_copies();
  };
  auto& outs = shared.others[1].weighed;
  shared.own.scored.template fill<kThreads>(all_queries<T>(job, args.q), first);
  shared.own.weighed.template fill<kThreads>(all_queries<T>(job, args.d_out), first);
  if (!args.silu) outs.template fill<kThreads>(all_queries<T>(job, args.out), first);
  fill(0);

  const SeenKeys seen(job);
  WarpSums<T, kWidth> d_queries;
  Query about[2] = {};
  JO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const int query = first + d_queries.row(2 * side);
    if (query >= job.segment.queries()) continue;
    const float* norms = job.queries<float>(args.norms)(query);
    about[side] = {norms[0], log2f(norms[1]), 0, seen.by_own[side]};
  }
  wait_for_copies();
  __syncthreads();
  JO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const int line = d_queries.row(2 * side);
    if (!args.silu) about[side].mean = dot_of_lines(outs, shared.own.weighed, line);
    if (lane_index() % 4 == 0 && first + line < job.segment.queries()) {
      Queries::of(args, job)[first + line] = about[side];
    }
  }

  LongTotals<T, decltype(d_queries)> totals;
  JO_NO_UNROLL
  for (int key = 0; key < seen.by_any; key += kSide) {
    auto& other = shared.others[key / kSide % 2];
    const bool is_masked = key + kSide > seen.by_all;
    wait_for_copies();
    const bool leaks = __syncthreads_or(is_masked && has_own_non_finite(other.scored));
    Scores<T> scores, d_scores;
    scores.add_dots(shared.own.scored, other.scored);
    d_scores.add_dots(shared.own.weighed, other.weighed);
    if (key + kSide < seen.by_any) fill(key + kSide);

    weigh(args, scores, d_scores, is_masked,
          [&](int i) { return std::pair(about[scores.side(i)], key + scores.column(i)); });
    Held<T> factors = rounded(d_scores);
    if (leaks) {
      take_out_non_finite(d_queries, factors, other.scored,
                          [&](int side, int line) { return key + line < about[side].seen; });
    }
    d_queries.add_lines(other.scored, factors);
    if (const Progress progress{key + kSide, seen.by_any}; progress.ends_run()) {
      totals.take(d_queries, progress.is_first(), progress.is_last());
    }
  }
  JO_UNROLL
  for (int i = 0; i < d_queries.kCount; ++i) d_queries[i] *= static_cast<float>(args.scale);
  shared.own.scored.template write<kThreads>(d_queries, all_queries<T>(job, args.d_q), first);
}

// Here the scores have a row for each key.
template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 2)
    differentiate_half_keys(Backward args, AttentionGrid grid) {
  const AttentionJob job(args, grid, false);
  if (job.first >= job.segment.keys) return;
  auto& shared = *dynamic_shared<Shared<T, kWidth>>();
  const int first = static_cast<int>(job.first), end = static_cast<int>(job.segment.queries());
  const int begin = static_cast<int>(job.segment.first_query_to_see(first));
  const auto fill = [&](int query, int turn) {
    shared.others[turn].scored.template fill<kThreads>(shared.q, query);
    shared.others[turn].weighed.template fill<kThreads>(shared.d_out, query);
    if (const int own = threadIdx.x; own < kSide) {
      copy_async<16>(&shared.about[turn][own], &shared.queries[query + own], query + own < end);
    }
    commit_copies();
  };
  if (threadIdx.x == 0) {
    shared.queries = Queries::of(args, job);
    shared.first_to_see_all = static_cast<int>(
        job.segment.first_query_to_see(lesser(job.first + kSide, job.segment.keys) - 1));
    shared.q = all_queries<T>(job, args.q);
    shared.d_out = all_queries<T>(job, args.d_out);
    shared.d_k = all_keys<T>(job, args.d_k);
    shared.d_v = all_keys<T>(job, args.d_v);
  }
  __syncthreads();
  if (begin < end) {
    shared.own.scored.template fill<kThreads>(all_keys<T>(job, args.k), first);
    shared.own.weighed.template fill<kThreads>(all_keys<T>(job, args.v), first);
    fill(begin, 0);
  }

  WarpSums<T, kWidth> d_keys, d_values;
  LongTotals<T, decltype(d_keys)> key_totals, value_totals;
  JO_NO_UNROLL
  for (int query = begin, turn = 0; query < end; query += kSide, turn ^= 1) {
    auto& other = shared.others[turn];
    const Query* about = shared.about[turn];
    const bool is_masked = query < shared.first_to_see_all || query + kSide > end;
    wait_for_copies();
    const bool leaks =
        __syncthreads_or(query < shared.first_to_see_all &&
                         (has_own_non_finite(other.scored) || has_own_non_finite(other.weighed)));
    Scores<T> scores, d_scores;
    scores.add_dots(shared.own.scored, other.scored);
    d_scores.add_dots(shared.own.weighed, other.weighed);
    if (query + kSide < end) fill(query + kSide, turn ^ 1);

    weigh(args, scores, d_scores, is_masked,
          [&](int i) { return std::pair(about[scores.column(i)], first + scores.row(i)); });
    Held<T> weights = rounded(scores), factors = rounded(d_scores);
    if (leaks) {
      const auto sees = [&](int side, int line) {
        return first + scores.row(2 * side) < about[line].seen;
      };
      take_out_non_finite(d_values, weights, other.weighed, sees);
      take_out_non_finite(d_keys, factors, other.scored, sees);
    }
    d_values.add_lines(other.weighed, weights);
    d_keys.add_lines(other.scored, factors);
    if (const Progress progress{query + kSide - begin, end - begin}; progress.ends_run()) {
      key_totals.take(d_keys, progress.is_first(), progress.is_last());
      value_totals.take(d_values, progress.is_first(), progress.is_last());
    }
  }
  JO_UNROLL
  for (int i = 0; i < d_keys.kCount; ++i) d_keys[i] *= static_cast<float>(args.scale);
  shared.own.scored.template write<kThreads>(d_keys, shared.d_k, first);
  shared.own.weighed.template write<kThreads>(d_values, shared.d_v, first);
}

}  // namespace

void differentiate_in_warps(Stream& stream, const AttentionBackward& given) {
  const Backward args{given, stream.scratch<Query>(given.q.count * given.q.rows)};
  dispatch_halves(args, [&]<class T, int kWidth>(T, std::integral_constant<int, kWidth>) {
    launch_warps<Shared<T, kWidth>>(stream, differentiate_half_queries<T, kWidth>, args, true);
    launch_warps<Shared<T, kWidth>>(stream, differentiate_half_keys<T, kWidth>, args, false);
  });
}

}  // namespace jagged::cuda
