// The backward pass of attention in half types, on tensor cores. For one head of one segment, with
// weights P [n, m] and no score modifiers,
//
//   dV = P.T @ dO                 dS = P * (dO @ V.T - delta)
//   dQ = scale * dS @ K           delta = rowsum(dO * O) - dLSE
//   dK = scale * dS.T @ Q
//
// There are two launches. In the first, a block holds 64 queries and loops over keys, for delta,
// dQ and the bias tables. In the second, it holds 64 keys and loops over queries, for dK and dV.
// Each recomputes P, so that no two blocks add to one element. Each of the four warps has 16 of
// the 64.
#include "kernels/attention/half_modifiers_cuda.cuh"

namespace jagged::cuda {
namespace {

// The statistics of one query, which the first launch writes for the second.
struct alignas(16) Query {
  float row_max, log2_inverse_row_sum, delta;
};

struct Backward : AttentionBackward {
  Pointer<Query> query_stats;  // [N, H]
  TableSums<float> tables;
};

// The statistics of a segment's queries for one KV head.
struct Queries {
  Query* first;
  HeadRows rows;

  static JO_DEVICE Queries of(const Backward& args, const AttentionJob& job) {
    const auto group = static_cast<unsigned>(args.group);
    return {args.query_stats + job.segment.first_row * args.q.rows + job.head * group,
            {args.q.rows, 1, group}};
  }
  JO_DEVICE Query& operator[](int query) const { return in_global(first)[rows(query)]; }
};

// The tiles come in pairs, (Q, dO) and (K, V). A block keeps one pair resident, and streams the
// other through two buffers. `for_scores` is Q or K, and `for_d_weights` is dO or V.
template <class T, int kWidth>
struct Shared {
  struct Pair {
    HalfTile<T, kWidth> for_scores, for_d_weights;
  } resident, streamed[2];
  Query query_stats[2][kSide];
  // These are kept in shared memory to save registers. For the resident side, the windows are those
  // of its gradients.
  Queries queries;
  TileLoop loop;
  HeadLines lines;
  int first_key;
  RunTotals<T> totals[2];
  Window<HeadRows> q, d_out;
  Window<EvenRows> k, v;
};

// The gradients of a tile of scores, on their way to those of the bias tables. Each row is rotated,
// so that the threads that sum diagonals read different banks.
struct ScoreGradients {
  float numbers[kSide * kSide];

  JO_DEVICE float& operator()(int query, int key) {
    return numbers[query * kSide + (key + 9 * query) % kSide];
  }
};

// With wide heads there is no room for them, so they overwrite the tile of V, which is as large.
template <class T, int kWidth>
struct SharedWithGradients : Shared<T, kWidth> {
  static constexpr bool kReusesValues = sizeof(HalfTile<T, kWidth>) == sizeof(ScoreGradients);
  std::conditional_t<kReusesValues, char, ScoreGradients> own;

  JO_DEVICE ScoreGradients& gradients(int tile) {
    void* const values = &this->streamed[tile % 2].for_d_weights;
    return *static_cast<ScoreGradients*>(kReusesValues ? values : &own);
  }
};

// Turns a score into its weight, and the gradient of that weight into the score's.
template <bool kSilu>
JO_DEVICE void weigh_one(float& score, float& gradient, const Query& query) {
  if constexpr (kSilu) {
    const float gate = quick_sigmoid(score);
    score *= gate;
    gradient *= gate + score * (1 - gate);
  } else {
    score = power_of_two((score - query.row_max) * kLog2E + query.log2_inverse_row_sum);
    gradient = score * (gradient - query.delta);
  }
}

// Turns dot products into the weights P, and the gradients of P into those of the scores, in place.
template <class T, class StatsOf>
JO_DEVICE void weigh(const Backward& args, Scores<T>& scores, Scores<T>& d_scores,
                     const StatsOf& stats_of) {
  JO_UNROLL
  for (int i = 0; i < scores.kCount; ++i) {
    scores[i] = scaled_score(scores[i], static_cast<float>(args.scale));
  }
  if (args.silu) {
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) weigh_one<true>(scores[i], d_scores[i], {});
  } else {
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) weigh_one<false>(scores[i], d_scores[i], stats_of(i));
  }
}

// The same with modifiers. `d_bias(i, gradient)` gets the gradient of each score's bias.
template <class T, class Modifiers, class StatsOf, class DBias>
JO_DEVICE void weigh(const Backward& args, Scores<T>& scores, Scores<T>& d_scores,
                     const StatsOf& stats_of, Modifiers modifiers, const DBias& d_bias) {
  modifiers.apply(scores, [&](int i, const ModifiedScore& modified) {
    const float kept = modified.is_kept ? static_cast<float>(args.modifiers.dropout.factor) : 0;
    float weight = modified.score, gradient = d_scores[i] * kept;
    args.silu ? weigh_one<true>(weight, gradient, {})
              : weigh_one<false>(weight, gradient, stats_of(i));
    d_bias(i, gradient);
    scores[i] = weight * kept;
    d_scores[i] = gradient * modified.slope;
  });
}

template <class T>
JO_DEVICE RegisterOperand<T> rounded(Scores<T>& scores) {
  RegisterOperand<T> held;
  JO_UNROLL
  for (int i = 0; i < scores.kCount; i += 2) held.set(i, scores[i], scores[i + 1]);
  return held;
}

// The dot product of one line of two tiles. The four threads that hold that row call this together.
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

template <class T, int kWidth, bool kModified>
__global__ void __launch_bounds__(kThreads, kWidth == 64 && !kModified ? 3 : 2)
    differentiate_half_queries(Backward args, AttentionGrid grid) {
  const AttentionJob job(args, grid, true);
  if (job.first >= job.segment.queries()) return;
  auto& shared = *dynamic_shared<Shared<T, kWidth>>();
  const int first = static_cast<int>(job.first);
  const BlockLines<true> resident(job);
  const ThreadMask thread_mask(resident);
  if (threadIdx.x == 0) {
    shared.loop = TileLoop::of(resident);
    if (kModified) shared.lines = HeadLines::of(job);
    shared.totals[0] = job.totals<T, kWidth>(grid.totals[0], args.d_q, true, resident.count());
    shared.k = all_keys<T>(job, args.k);
    shared.v = all_keys<T>(job, args.v);
    shared.q = all_queries<T>(job, args.d_q);
  }
  __syncthreads();
  const auto& tiles = shared.loop.tiles;
  const auto fill = [&](int tile) {
    shared.streamed[tile % 2].for_scores.template fill<kThreads>(shared.k, tiles[tile]);
    shared.streamed[tile % 2].for_d_weights.template fill<kThreads>(shared.v, tiles[tile]);
    commit_copies();
  };
  auto& outs = shared.streamed[1].for_d_weights;
  shared.resident.for_scores.template fill<kThreads>(all_queries<T>(job, args.q), first);
  shared.resident.for_d_weights.template fill<kThreads>(all_queries<T>(job, args.d_out), first);
  if (!args.silu) outs.template fill<kThreads>(all_queries<T>(job, args.out), first);
  fill(0);

  WarpSums<T, kWidth> d_queries;
  Query query_stats[2] = {};
  JO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const int query = first + d_queries.row(2 * side);
    if (query >= job.segment.queries()) continue;
    const float* stats = job.queries<float>(args.stats)(query);
    const int row = query / static_cast<int>(args.group);
    const float d_lse =
        args.d_lse_at<float>(job.segment.first_row + row, (job.head - row) * args.group + query);
    query_stats[side] = {stats[0], log2f(stats[1]), -d_lse};
  }
  wait_for_copies();
  __syncthreads();
  JO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const int line = d_queries.row(2 * side);
    if (!args.silu)
      query_stats[side].delta += dot_of_lines(outs, shared.resident.for_d_weights, line);
    if (lane_index() % 4 == 0 && first + line < job.segment.queries()) {
      Queries::of(args, job)[first + line] = query_stats[side];
    }
  }

  TableGradients<float, kSide, kThreads> tables;
  JO_NO_UNROLL
  for (int tile = 0; tile < tiles.count; ++tile) {
    auto& other = shared.streamed[tile % 2];
    const bool is_masked = shared.loop.is_masked(tiles[tile]);
    wait_for_copies();
    const bool masks_non_finite =
        __syncthreads_or(is_masked && thread_copied_non_finite(other.for_scores));
    Scores<T> scores, d_scores;
    scores.add_dots(shared.resident.for_scores, other.for_scores);
    d_scores.add_dots(shared.resident.for_d_weights, other.for_d_weights);
    if (tile + 1 < tiles.count) fill(tile + 1);

    const auto stats_of = [&](int i) { return query_stats[scores.side(i)]; };
    if constexpr (kModified) {
      const HeadLines& lines = shared.lines;
      const int key = tiles[tile];
      const bool has_tables = args.d_position || args.d_time;
      auto& gradients = dynamic_shared<SharedWithGradients<T, kWidth>>()->gradients(tile);
      const auto gradient = [&](int i) -> float& {
        return gradients(scores.row(i), scores.column(i));
      };
      if (has_tables) __syncthreads();
      weigh(args, scores, d_scores, stats_of, TileModifiers<true>(args, lines, first, key),
            [&](int i, float value) {
              if (has_tables) gradient(i) = value;
            });
      if (has_tables) {
        if (is_masked) thread_mask.mask(key, [&](int i) { gradient(i) = 0; });
        __syncthreads();
        tables.add(
            args, args.tables, min(kSide, lines.queries - first), min(kSide, lines.keys - key), key,
            lines.first_key + key, [&](int row, int column) { return gradients(row, column); },
            [&](int row) { return lines.query(args.modifiers, first + row); });
      }
    } else {
      weigh(args, scores, d_scores, stats_of);
    }
    if (is_masked) thread_mask.mask(tiles[tile], [&](int i) { d_scores[i] = 0; });
    RegisterOperand<T> factors = rounded(d_scores);
    if (masks_non_finite)
      take_out_non_finite(d_queries, factors, other.for_scores, thread_mask.of_tile(tiles[tile]));
    d_queries.add_lines(other.for_scores, factors);
    if (tiles.ends_run(tile)) RunTotals<T>(shared.totals[0]).take(d_queries, tiles, tile);
  }
  if (kModified) tables.flush(args.tables);
  JO_UNROLL
  for (int i = 0; i < d_queries.kCount; ++i) d_queries[i] *= static_cast<float>(args.scale);
  shared.resident.for_scores.template write<kThreads>(d_queries, shared.q, first);
}

// The scores are computed transposed here, with a row for each key.
template <class T, int kWidth, bool kModified>
__global__ void __launch_bounds__(kThreads, 2)
    differentiate_half_keys(Backward args, AttentionGrid grid) {
  const AttentionJob job(args, grid, false);
  if (job.first >= job.segment.keys) return;
  auto& shared = *dynamic_shared<Shared<T, kWidth>>();
  const int first = static_cast<int>(job.first);
  const BlockLines<false> resident(job);
  const ThreadMask thread_mask(resident);
  const auto& tiles = shared.loop.tiles;
  const auto fill = [&](int tile) {
    const int query = tiles[tile], turn = tile % 2;
    shared.streamed[turn].for_scores.template fill<kThreads>(shared.q, query);
    shared.streamed[turn].for_d_weights.template fill<kThreads>(shared.d_out, query);
    if (const int line = threadIdx.x; line < kSide) {
      copy_async<16>(&shared.query_stats[turn][line], &shared.queries[query + line],
                     query + line < shared.q.rows);
    }
    commit_copies();
  };
  if (threadIdx.x == 0) {
    shared.queries = Queries::of(args, job);
    shared.first_key = first;
    shared.loop = TileLoop::of(resident);
    if (kModified) shared.lines = HeadLines::of(job);
    shared.totals[0] = job.totals<T, kWidth>(grid.totals[0], args.d_k, false, resident.count());
    shared.totals[1] = job.totals<T, kWidth>(grid.totals[1], args.d_v, false, resident.count());
    shared.q = all_queries<T>(job, args.q);
    shared.d_out = all_queries<T>(job, args.d_out);
    shared.k = all_keys<T>(job, args.d_k);
    shared.v = all_keys<T>(job, args.d_v);
  }
  __syncthreads();
  if (tiles.count > 0) {
    shared.resident.for_scores.template fill<kThreads>(all_keys<T>(job, args.k), first);
    shared.resident.for_d_weights.template fill<kThreads>(all_keys<T>(job, args.v), first);
    fill(0);
  }

  WarpSums<T, kWidth> d_keys, d_values;
  JO_NO_UNROLL
  for (int tile = 0; tile < tiles.count; ++tile) {
    auto& other = shared.streamed[tile % 2];
    const Query* query_stats = shared.query_stats[tile % 2];
    const bool is_masked = shared.loop.is_masked(tiles[tile]);
    wait_for_copies();
    const bool masks_non_finite =
        __syncthreads_or(is_masked && (thread_copied_non_finite(other.for_scores) ||
                                       thread_copied_non_finite(other.for_d_weights)));
    Scores<T> scores, d_scores;
    scores.add_dots(shared.resident.for_scores, other.for_scores);
    d_scores.add_dots(shared.resident.for_d_weights, other.for_d_weights);
    if (tile + 1 < tiles.count) fill(tile + 1);

    const auto stats_of = [&](int i) { return query_stats[scores.column(i)]; };
    if constexpr (kModified) {
      weigh(args, scores, d_scores, stats_of,
            TileModifiers<false>(args, shared.lines, shared.first_key, tiles[tile]),
            [](int, float) {});
    } else {
      weigh(args, scores, d_scores, stats_of);
    }
    if (is_masked) thread_mask.mask(tiles[tile], [&](int i) { scores[i] = d_scores[i] = 0; });
    RegisterOperand<T> weights = rounded(scores), factors = rounded(d_scores);
    if (masks_non_finite) {
      const ThreadMask::Bits sees = thread_mask.of_tile(tiles[tile]);
      take_out_non_finite(d_values, weights, other.for_d_weights, sees);
      take_out_non_finite(d_keys, factors, other.for_scores, sees);
    }
    d_values.add_lines(other.for_d_weights, weights);
    d_keys.add_lines(other.for_scores, factors);
    if (tiles.ends_run(tile)) {
      RunTotals<T>(shared.totals[0]).take(d_keys, tiles, tile);
      RunTotals<T>(shared.totals[1]).take(d_values, tiles, tile);
    }
  }
  JO_UNROLL
  for (int i = 0; i < d_keys.kCount; ++i) d_keys[i] *= static_cast<float>(args.scale);
  shared.resident.for_scores.template write<kThreads>(d_keys, shared.k, shared.first_key);
  shared.resident.for_d_weights.template write<kThreads>(d_values, shared.v, shared.first_key);
}

}  // namespace

void launch_half_backward(Stream& stream, const AttentionBackward& given,
                          const AttentionPass& by_queries, const AttentionPass& by_keys) {
  const Backward args{given, stream.scratch<Query>(given.q.count * given.q.rows), {stream, given}};
  dispatch_halves(args, [&]<class T, int kWidth, bool kModified>(HalfForm<T, kWidth, kModified>) {
    using OfQueries =
        std::conditional_t<kModified, SharedWithGradients<T, kWidth>, Shared<T, kWidth>>;
    by_queries.launch<T, OfQueries>(stream, differentiate_half_queries<T, kWidth, kModified>, args,
                                    kSide, kWidth, kThreads);
    by_keys.launch<T, Shared<T, kWidth>>(stream, differentiate_half_keys<T, kWidth, kModified>,
                                         args, kSide, kWidth, kThreads);
  });
  args.tables.write(stream, args);
}

}  // namespace jagged::cuda
