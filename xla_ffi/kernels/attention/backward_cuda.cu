// The backward pass of attention on CUDA, for every dtype, width and option. Half types with heads
// of up to 128 go to half_backward_cuda.cu instead.
//
// For one head of one segment, with weights P [n, m] and no score modifiers,
//
//   dV = P.T @ dO                 dS = P * (dO @ V.T - delta)
//   dQ = scale * dS @ K           delta = rowsum(dO * O) - dLSE
//   dK = scale * dS.T @ Q
//
// After a launch for delta, there are two passes. In one, a block holds a tile of queries and loops
// over keys, for dQ and the bias tables. In the other, it holds a tile of keys and loops over
// queries, for dK and dV. Each recomputes P, so that no two blocks add to one element of dQ, dK or
// dV.
#include "kernels/attention/halves_cuda.cuh"
#include "kernels/attention/table_gradients_cuda.cuh"

namespace jagged::cuda {
namespace {

template <class A>
struct Backward : AttentionBackward {
  Stack deltas;  // [N, H, 1]. See `weigh_by_softmax`.
  TableSums<A> tables;
};

// Eight threads compute the delta of one head of one row.
constexpr int kDeltaThreads = 8;

template <class T>
__global__ void __launch_bounds__(kBlockThreads) compute_deltas(Backward<Accum<T>> args) {
  const int64_t head = global_thread() / kDeltaThreads, width = args.out.width;
  const bool inside = head < args.out.count * args.out.rows;
  const int64_t row = head / args.out.rows;
  const int64_t first = row * args.d_out.step + (head - row * args.out.rows) * args.d_out.row_step;
  const T *out = args.out.template at<T>(0), *d_out = args.d_out.template at<T>(0);
  Accum<T> sum = 0;
  for (int64_t i = threadIdx.x % kDeltaThreads; inside && i < width; i += kDeltaThreads) {
    sum += widen(out[head * width + i]) * widen(d_out[first + i]);
  }
  sum = warp_reduce(sum, Plus{}, kDeltaThreads);
  if (!inside || threadIdx.x % kDeltaThreads != 0) return;
  args.deltas.template at<Accum<T>>(0)[head] = sum - args.template d_lse_at<Accum<T>>(0, head);
}

template <class T, int kWidth>
struct Shared {
  static constexpr int kSide = kHeads<T, kWidth>;

  HeadTile<T, kWidth> queries, keys, values, d_outs;
  union {
    Tile<T, kSide, kSide> factors;
    Tile<Accum<T>, kSide, kSide> biases;  // Later overwritten by their gradients.
  };
  struct Query {
    Accum<T> row_max, inverse_row_sum, delta;
    uint64_t seen, kept;
  } query_stats[kSide];
};

// Not inlined, so that one copy of the code serves all of a thread's scores.
template <class A>
__device__ __attribute__((noinline)) SoftCapped<A> soft_cap_out_of_line(A score, A cap) {
  return soft_cap(score, cap);
}

// The work on one tile of queries and one tile of keys, which both passes share.
template <class T, int kWidth>
class TilePair {
  using A = Accum<T>;
  using Line = QueryLine<T, kWidth>;
  static constexpr int kSide = kHeads<T, kWidth>;

 public:
  using Scores = Sums<T, kSide, kSide, false, true>;

  JO_DEVICE TilePair(const Backward<A>& args, const AttentionJob& job)
      : shared(*dynamic_shared<Shared<T, kWidth>>()),
        queries(shared.queries, job.queries<T>(args.q)),
        keys(shared.keys, job.keys<T>(args.k)),
        values(shared.values, job.keys<T>(args.v)),
        d_outs(shared.d_outs, job.queries<T>(args.d_out)),
        args_(args),
        job_(job) {}

  // Computes the weights P and score gradients dS, which must both start as 0. Slices are loaded in
  // an order that leaves the job's slice in the shared tiles.
  JO_DEVICE void weigh(int64_t query, int query_count, int64_t key, int key_count, Scores& weights,
                       Scores& d_scores, bool adds_to_tables) {
    const Interval tile_queries{query, query + query_count};
    is_masked_ = !job_.segment.keys_seen_by_all(tile_queries).covers({key, key + key_count});
    const int64_t width = max<int64_t>(1, max(args_.q.width, args_.v.width));
    const int slices = static_cast<int>(ceil_div(width, kWidth));
    for (int step = 1; step <= slices; ++step) {
      const int slice = (job_.slice + step) % slices;
      __syncthreads();
      if (step == 1) load_query_stats(tile_queries, key);
      queries.hold(query, query_count, slice);
      d_outs.hold(query, query_count, slice);
      keys.hold(key, key_count, slice);
      values.hold(key, key_count, slice);
      __syncthreads();
      add_product<T>(weights, queries.tile, keys.tile, keys.columns(slice));
      add_product<T>(d_scores, d_outs.tile, values.tile, values.columns(slice));
    }
    const ScoreModifiers& modifiers = args_.modifiers;
    JO_UNROLL
    for (int i = 0; i < Scores::kCount; ++i) {
      const auto& query_stats = shared.query_stats[weights.row(i)];
      A& bias = shared.biases[weights.row(i)][weights.column(i)];
      const bool sees = query_stats.seen >> weights.column(i) & 1;
      const A kept =
          query_stats.kept >> weights.column(i) & 1 ? static_cast<A>(modifiers.dropout.factor) : 0;
      SoftCapped<A> modified{weights[i] * static_cast<A>(args_.scale), 1};
      if (modifiers.softcap != 0)
        modified = soft_cap_out_of_line(modified.score, static_cast<A>(modifiers.softcap));
      if (modifiers.has_bias() && sees) modified.score += bias;
      const WeightAndGradient<A> result =
          args_.silu ? weigh_by_silu(modified.score, d_scores[i] * kept)
                     : weigh_by_softmax(modified.score, d_scores[i] * kept, query_stats.row_max,
                                        query_stats.inverse_row_sum, query_stats.delta);
      if (adds_to_tables) bias = sees ? result.d_score : 0;
      weights[i] = sees ? result.weight * kept : 0;
      d_scores[i] = sees ? result.d_score * modified.slope : 0;
    }
    if (!modifiers.has_bias()) return;
    __syncthreads();
    if (!adds_to_tables) return;
    tables_.add(
        args_, args_.tables, query_count, key_count, key, job_.segment.first_key + key,
        [&](int row, int column) { return shared.biases[row][column]; },
        [&](int row) { return args_.info_of(job_.segment, job_.head, query + row); });
    __syncthreads();
  }

  JO_DEVICE void flush_tables() { tables_.flush(args_.tables); }

  // sums += factors @ tile, or factors.T @ tile if `kByKey`.
  template <bool kByKey>
  JO_DEVICE void add(Sums<T, kSide, kWidth, kByKey, false>& sums, Scores& factors,
                     const HeadTile<T, kWidth>& tile, int query_count, int key_count) {
    JO_UNROLL
    for (int i = 0; i < Scores::kCount; ++i) {
      shared.factors[factors.row(i)][factors.column(i)] = narrow<T>(factors[i]);
    }
    const int depth = kByKey ? query_count : key_count;
    if (__syncthreads_or(is_masked_ && has_non_finite(tile))) {
      add_seen<T, kByKey>(sums, shared.factors, tile, depth,
                          [&](int query) { return shared.query_stats[query].seen; });
    } else {
      add_product<T>(sums, shared.factors, tile, depth);
    }
  }

  template <class Block>
  JO_DEVICE void write(const Heads<T>& to, int count, Block& sums, A scale) {
    write_heads<T, kWidth>(to.template window<kWidth>(job_.first, count, job_.slice),
                           shared.queries, sums, [=](int) { return scale; });
  }

  Shared<T, kWidth>& shared;
  HeadCache<T, kWidth> queries, keys, values, d_outs;

 private:
  JO_DEVICE void load_query_stats(Interval tile_queries, int64_t key) const {
    const int query = Line::query();
    const Line line(args_, job_, tile_queries, key,
                    [&](int at, A bias) { shared.biases[query][at] = bias; });
    if (!Line::leads()) return;
    auto& query_stats = shared.query_stats[query];
    query_stats = {0, 0, 0, line.seen, line.kept};
    if (args_.silu || query >= tile_queries.size()) return;
    const A* stats = job_.queries<A>(args_.stats).from(tile_queries.begin)(query);
    query_stats.row_max = stats[0];
    query_stats.inverse_row_sum = stats[1];
    query_stats.delta = *job_.queries<A>(args_.deltas).from(tile_queries.begin)(query);
  }

  const Backward<A>& args_;
  const AttentionJob& job_;
  bool is_masked_;
  TableGradients<A, kSide, kBlockThreads> tables_;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kBlockThreads, 1)
    differentiate_queries(Backward<Accum<T>> args, AttentionGrid grid) {
  constexpr int kSide = kHeads<T, kWidth>;
  const AttentionJob job(args, grid, true);
  const int count = heads_from<T, kWidth>(job.first, max(job.first, job.segment.queries()));
  if (count == 0) return;
  TilePair<T, kWidth> tile_pair(args, job);
  Sums<T, kSide, kWidth, false, false> d_queries;
  const bool adds_to_tables = job.slice == 0 && (args.d_position || args.d_time);
  const auto tiles =
      TileRange<int64_t, kSide>::over(job.segment.keys_seen_by_any({job.first, job.first + count}));
  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    const int key_count = heads_from<T, kWidth>(tiles[tile], job.segment.keys);
    typename TilePair<T, kWidth>::Scores weights, d_scores;
    tile_pair.weigh(job.first, count, tiles[tile], key_count, weights, d_scores, adds_to_tables);
    tile_pair.template add<false>(d_queries, d_scores, tile_pair.keys.tile, count, key_count);
    if (tiles.ends_run(tile)) {
      job.totals<T, kWidth>(grid.totals[0], args.d_q, true, count).take(d_queries, tiles, tile);
    }
  }
  tile_pair.flush_tables();
  tile_pair.write(job.queries<T>(args.d_q), count, d_queries, static_cast<Accum<T>>(args.scale));
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kBlockThreads, 1)
    differentiate_keys(Backward<Accum<T>> args, AttentionGrid grid) {
  constexpr int kSide = kHeads<T, kWidth>;
  const AttentionJob job(args, grid, false);
  const int count = heads_from<T, kWidth>(job.first, max(job.first, job.segment.keys));
  if (count == 0) return;
  TilePair<T, kWidth> tile_pair(args, job);
  Sums<T, kSide, kWidth, true, false> d_keys, d_values;
  const auto tiles = TileRange<int64_t, kSide>::over(
      job.segment.queries_that_see_any({job.first, job.first + count}));
  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    const int query_count = heads_from<T, kWidth>(tiles[tile], job.segment.queries());
    typename TilePair<T, kWidth>::Scores weights, d_scores;
    tile_pair.weigh(tiles[tile], query_count, job.first, count, weights, d_scores, false);
    tile_pair.template add<true>(d_values, weights, tile_pair.d_outs.tile, query_count, count);
    __syncthreads();
    tile_pair.template add<true>(d_keys, d_scores, tile_pair.queries.tile, query_count, count);
    if (tiles.ends_run(tile)) {
      job.totals<T, kWidth>(grid.totals[0], args.d_k, false, count).take(d_keys, tiles, tile);
      job.totals<T, kWidth>(grid.totals[1], args.d_v, false, count).take(d_values, tiles, tile);
    }
  }
  tile_pair.write(job.keys<T>(args.d_k), count, d_keys, static_cast<Accum<T>>(args.scale));
  tile_pair.write(job.keys<T>(args.d_v), count, d_values, 1);
}

template <class T, int kWidth>
void differentiate(Stream& stream, const AttentionBackward& given, const AttentionPass& by_queries,
                   const AttentionPass& by_keys) {
  using A = Accum<T>;
  const int64_t heads = given.silu ? 0 : given.q.count * given.q.rows;
  const Backward<A> args{given,
                         {stream.scratch<A>(heads), given.q.count, given.q.rows, 1, kStoredAs<A>},
                         {stream, given}};
  stream.launch(compute_deltas<T>, {ceil_div(heads * kDeltaThreads, kBlockThreads)}, args);
  by_queries.launch<T, Shared<T, kWidth>>(stream, differentiate_queries<T, kWidth>, args,
                                          kHeads<T, kWidth>, kWidth, kBlockThreads);
  by_keys.launch<T, Shared<T, kWidth>>(stream, differentiate_keys<T, kWidth>, args,
                                       kHeads<T, kWidth>, kWidth, kBlockThreads);
  args.tables.write(stream, args);
}

}  // namespace

JO_CUDA_KERNEL(jagged_attention_backward_v2) {
  AttentionBackward args(call);
  validate(stream, args);
  clear_unused_rows(stream, args, true, args.d_q);
  clear_unused_rows(stream, args, false, args.d_k, args.d_v);
  const AttentionPass by_queries{true, {args.d_q, {}}}, by_keys{false, {args.d_k, args.d_v}};
  if (suits_half_kernels(args)) return launch_half_backward(stream, args, by_queries, by_keys);
  dispatch_tiles(args, [&]<class T, int kWidth>(T, std::integral_constant<int, kWidth>) {
    differentiate<T, kWidth>(stream, args, by_queries, by_keys);
  });
}

}  // namespace jagged::cuda
