// One pass gives the gradient of q and another those of k and v. Each works out the scores again,
// so that no two blocks add to one element. Most halves go to half_backward_cuda.cu.
#include "kernels/attention/halves_cuda.cuh"

namespace jagged::cuda {
namespace {

struct Backward : AttentionBackward {
  Stack means;  // [N, H, 1]: the dot product of out and d_out.
};

// Eight threads share a head.
constexpr int kMeanThreads = 8;

template <class T>
__global__ void __launch_bounds__(kBlockThreads) find_means(Backward args) {
  const int64_t head = global_thread() / kMeanThreads, width = args.out.width;
  const bool inside = head < args.out.count * args.out.rows;
  const int64_t row = head / args.out.rows;
  const int64_t first = row * args.d_out.step + (head - row * args.out.rows) * args.d_out.row_step;
  const T *out = args.out.at<T>(0), *d_out = args.d_out.at<T>(0);
  Accum<T> sum = 0;
  for (int64_t i = threadIdx.x % kMeanThreads; inside && i < width; i += kMeanThreads) {
    sum += widen(out[head * width + i]) * widen(d_out[first + i]);
  }
  sum = warp_reduce(sum, Plus{}, kMeanThreads);
  if (inside && threadIdx.x % kMeanThreads == 0) args.means.at<Accum<T>>(0)[head] = sum;
}

template <class T, int kWidth>
struct Shared {
  static constexpr int kSide = kHeads<T, kWidth>;

  HeadTile<T, kWidth> queries, keys, values, d_outs;
  Tile<T, kSide, kSide> factors;
  struct Query {
    Accum<T> peak, inverse_total, mean;
    int seen;
  } about[kSide];
};

// The meeting of a tile of queries with a tile of keys.
template <class T, int kWidth>
class Meeting {
  using A = Accum<T>;
  static constexpr int kSide = kHeads<T, kWidth>;

 public:
  using Scores = Sums<T, kSide, kSide, false, true>;

  JO_DEVICE Meeting(const Backward& args, const AttentionJob& job)
      : shared(*dynamic_shared<Shared<T, kWidth>>()),
        queries(shared.queries, job.queries<T>(args.q)),
        keys(shared.keys, job.keys<T>(args.k)),
        values(shared.values, job.keys<T>(args.v)),
        d_outs(shared.d_outs, job.queries<T>(args.d_out)),
        args_(args),
        job_(job) {}

  // Fills both, which start as 0, and leaves the job's slice in the tiles.
  JO_DEVICE void weigh(int64_t query, int query_count, int64_t key, int key_count, Scores& weights,
                       Scores& d_scores) {
    const int slices = static_cast<int>(ceil_div(greater(args_.q.width, args_.v.width), kWidth));
    for (int step = 1; step <= slices; ++step) {
      const int slice = (job_.slice + step) % slices;
      __syncthreads();
      if (step == 1 && threadIdx.x < kSide) describe(query, query_count, key);
      queries.hold(query, query_count, slice);
      d_outs.hold(query, query_count, slice);
      keys.hold(key, key_count, slice);
      values.hold(key, key_count, slice);
      __syncthreads();
      weights.add(queries.tile, keys.tile, keys.columns(slice));
      d_scores.add(d_outs.tile, values.tile, values.columns(slice));
    }
    JO_UNROLL
    for (int i = 0; i < Scores::kCount; ++i) {
      const auto about = shared.about[weights.row(i)];
      const A score = weights[i] * static_cast<A>(args_.scale);
      const Weighed<A> result = args_.silu ? weigh_by_silu(score, d_scores[i])
                                           : weigh_by_softmax(score, d_scores[i], about.peak,
                                                              about.inverse_total, about.mean);
      const bool sees = weights.column(i) < about.seen;
      weights[i] = sees ? result.weight : 0;
      d_scores[i] = sees ? result.d_score : 0;
    }
  }

  // sums += factors * tile, or with `factors` transposed if `kByKey`.
  template <bool kByKey>
  JO_DEVICE void add(Sums<T, kSide, kWidth, kByKey, false>& sums, Scores& factors,
                     const HeadTile<T, kWidth>& tile, int query_count, int key_count) {
    JO_UNROLL
    for (int i = 0; i < Scores::kCount; ++i) {
      shared.factors[factors.row(i)][factors.column(i)] = narrow<T>(factors[i]);
    }
    const int depth = kByKey ? query_count : key_count;
    if (__syncthreads_or(shared.about[0].seen < key_count && has_non_finite(tile))) {
      add_seen<T, kByKey>(sums, shared.factors, tile, depth,
                          [&](int query) { return shared.about[query].seen; });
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
  JO_DEVICE void describe(int64_t first, int count, int64_t key) const {
    const int query = threadIdx.x;
    auto& about = shared.about[query];
    about = {};
    if (query >= count) return;
    about.seen = heads_from<T, kWidth>(key, greater(key, job_.segment.keys_seen_by(first + query)));
    if (args_.silu) return;
    const A* norms = job_.queries<A>(args_.norms).from(first)(query);
    about.peak = norms[0];
    about.inverse_total = norms[1];
    about.mean = *job_.queries<A>(args_.means).from(first)(query);
  }

  const Backward& args_;
  const AttentionJob& job_;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kBlockThreads, 1)
    differentiate_queries(Backward args, AttentionGrid grid) {
  constexpr int kSide = kHeads<T, kWidth>;
  const AttentionJob job(args, grid, true);
  const int count = heads_from<T, kWidth>(job.first, greater(job.first, job.segment.queries()));
  if (count == 0) return;
  Meeting<T, kWidth> meeting(args, job);
  Sums<T, kSide, kWidth, false, false> d_queries;
  LongTotals<T, decltype(d_queries)> totals;
  const int64_t end = job.segment.keys_seen_by(job.first + count - 1);
  for (int64_t key = 0; key < end; key += kSide) {
    const int key_count = heads_from<T, kWidth>(key, end);
    typename Meeting<T, kWidth>::Scores weights, d_scores;
    meeting.weigh(job.first, count, key, key_count, weights, d_scores);
    meeting.template add<false>(d_queries, d_scores, meeting.keys.tile, count, key_count);
    if (const Progress progress{key + kSide, end}; progress.ends_run()) {
      totals.take(d_queries, progress.is_first(), progress.is_last());
    }
  }
  meeting.write(job.queries<T>(args.d_q), count, d_queries, static_cast<Accum<T>>(args.scale));
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kBlockThreads, 1)
    differentiate_keys(Backward args, AttentionGrid grid) {
  constexpr int kSide = kHeads<T, kWidth>;
  const AttentionJob job(args, grid, false);
  const int count = heads_from<T, kWidth>(job.first, greater(job.first, job.segment.keys));
  if (count == 0) return;
  Meeting<T, kWidth> meeting(args, job);
  Sums<T, kSide, kWidth, true, false> d_keys, d_values;
  LongTotals<T, decltype(d_keys)> key_totals, value_totals;
  const int64_t begin = job.segment.first_query_to_see(job.first), end = job.segment.queries();
  for (int64_t query = begin; query < end; query += kSide) {
    const int query_count = heads_from<T, kWidth>(query, end);
    typename Meeting<T, kWidth>::Scores weights, d_scores;
    meeting.weigh(query, query_count, job.first, count, weights, d_scores);
    meeting.template add<true>(d_values, weights, meeting.d_outs.tile, query_count, count);
    __syncthreads();
    meeting.template add<true>(d_keys, d_scores, meeting.queries.tile, query_count, count);
    if (const Progress progress{query + kSide - begin, end - begin}; progress.ends_run()) {
      key_totals.take(d_keys, progress.is_first(), progress.is_last());
      value_totals.take(d_values, progress.is_first(), progress.is_last());
    }
  }
  meeting.write(job.keys<T>(args.d_k), count, d_keys, static_cast<Accum<T>>(args.scale));
  meeting.write(job.keys<T>(args.d_v), count, d_values, 1);
}

}  // namespace

JO_CUDA_KERNEL(jagged_attention_backward_v1) {
  Backward args{AttentionBackward(call), {}};
  validate_offsets(stream, args);
  clear_unused_rows(stream, args, true, args.d_q);
  clear_unused_rows(stream, args, false, args.d_k, args.d_v);
  if (suits_warps(args)) return differentiate_in_warps(stream, args);
  dispatch_tiles(args, [&]<class T, int kWidth>(T, std::integral_constant<int, kWidth>) {
    const int64_t heads = args.silu ? 0 : args.q.count * args.q.rows;
    args.means = {stream.scratch<Accum<T>>(heads), args.q.count, args.q.rows, 1, args.norms.dtype};
    stream.launch(find_means<T>, {ceil_div(heads * kMeanThreads, kBlockThreads)}, args);
    launch_tiles<T, kWidth, Shared<T, kWidth>>(stream, differentiate_queries<T, kWidth>, args, true,
                                               args.q.width);
    launch_tiles<T, kWidth, Shared<T, kWidth>>(stream, differentiate_keys<T, kWidth>, args, false,
                                               greater(args.q.width, args.v.width));
  });
}

}  // namespace jagged::cuda
