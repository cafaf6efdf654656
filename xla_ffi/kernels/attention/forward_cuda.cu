// Attention for every dtype and width. Most halves go to half_forward_cuda.cu.
#include "kernels/attention/halves_cuda.cuh"

namespace jagged::cuda {
namespace {

template <class T, int kWidth>
struct Shared {
  static constexpr int kSide = kHeads<T, kWidth>;

  HeadTile<T, kWidth> queries, keys, values;
  Tile<Accum<T>, kSide, kSide> scores;
  // Tensor cores take weights in a half type. What rounding takes from them follows in a second
  // tile, so that the result is still rounded only once.
  Tile<T, kSide, kSide> weights[kIsHalf<T> ? 2 : 1];
  Accum<T> factors[kSide];
  int seen[kSide];
};

// One query's online softmax, which a few neighbouring threads run together.
template <class T, int kWidth>
class RunningSoftmax {
  using A = Accum<T>;
  static constexpr int kSide = kHeads<T, kWidth>, kThreads = kBlockThreads / kSide,
                       kEach = kSide / kThreads;

 public:
  static JO_DEVICE int query() { return threadIdx.x / kThreads; }
  static JO_DEVICE bool leads() { return threadIdx.x % kThreads == 0; }

  // Turns the query's first `seen` scores into weights, and the rest into 0. Leaves in `factors`
  // what the sums of earlier keys have to be multiplied by.
  JO_DEVICE void weigh(Shared<T, kWidth>& shared, int seen, bool silu) {
    const A* scores = shared.scores[query()];
    const int first = threadIdx.x % kThreads;
    A peak = peak_, total = 0;
    JO_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int key = first + i * kThreads;
      if (key < seen) peak = greater(peak, scores[key]);
    }
    peak = warp_reduce(peak, [](A a, A b) { return greater(a, b); }, kThreads);
    JO_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int key = first + i * kThreads;
      const A score = scores[key];
      const A weight = key >= seen ? 0 : silu ? score * sigmoid(score) : exponential(score - peak);
      total += weight;
      const T rounded = shared.weights[0][query()][key] = narrow<T>(weight);
      if constexpr (kIsHalf<T>)
        shared.weights[1][query()][key] = narrow<T>(weight - widen(rounded));
    }
    const A shrink = silu ? 1 : exponential(peak_ - peak);
    total_ = total_ * shrink + warp_reduce(total, Plus{}, kThreads);
    peak_ = peak;
    if (leads()) shared.factors[query()] = shrink;
  }

  // Leaves in `factors` what the totals of earlier runs have to be multiplied by.
  JO_DEVICE void end_run(Shared<T, kWidth>& shared, bool is_last, bool silu) {
    const A shrink = silu ? 1 : exponential(earlier_peak_ - peak_);
    earlier_total_ = earlier_total_ * shrink + total_;
    earlier_peak_ = peak_;
    total_ = is_last ? static_cast<A>(earlier_total_) : 0;
    if (leads()) shared.factors[query()] = shrink;
  }

  JO_DEVICE A peak() const { return peak_; }
  JO_DEVICE A inverse_total() const { return total_ == 0 ? 0 : 1 / total_; }

 private:
  A peak_ = lowest_peak<A>(), total_ = 0, earlier_peak_ = peak_;
  double earlier_total_ = 0;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kBlockThreads, 1) attend(Attention args, AttentionGrid grid) {
  using A = Accum<T>;
  constexpr int kSide = kHeads<T, kWidth>;
  const AttentionJob job(args, grid, true);
  const int count = heads_from<T, kWidth>(job.first, greater(job.first, job.segment.queries()));
  if (count == 0) return;
  auto& shared = *dynamic_shared<Shared<T, kWidth>>();
  HeadCache<T, kWidth> queries(shared.queries, job.queries<T>(args.q));
  HeadCache<T, kWidth> keys(shared.keys, job.keys<T>(args.k)),
      values(shared.values, job.keys<T>(args.v));
  Sums<T, kSide, kWidth, false, false> sums;
  LongTotals<T, decltype(sums)> totals;
  RunningSoftmax<T, kWidth> softmax;
  const int query = softmax.query();
  const int64_t seen = query < count ? job.segment.keys_seen_by(job.first + query) : 0;
  const int64_t end = job.segment.keys_seen_by(job.first + count - 1);
  for (int64_t key = 0; key < end; key += kSide) {
    const int key_count = heads_from<T, kWidth>(key, end);
    Sums<T, kSide, kSide, false, true> scores;
    for (int slice = 0; slice == 0 || keys.columns(slice) > 0; ++slice) {
      __syncthreads();
      queries.hold(job.first, count, slice);
      keys.hold(key, key_count, slice);
      values.hold(key, key_count, job.slice);
      __syncthreads();
      scores.add(queries.tile, keys.tile, keys.columns(slice));
    }
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      shared.scores[scores.row(i)][scores.column(i)] = scores[i] * static_cast<A>(args.scale);
    }
    const int seen_here = heads_from<T, kWidth>(key, greater(key, seen));
    if (softmax.leads()) shared.seen[query] = seen_here;
    __syncthreads();
    softmax.weigh(shared, seen_here, args.silu);
    const bool leaks = __syncthreads_or(shared.seen[0] < key_count && has_non_finite(values.tile));
    JO_UNROLL
    for (int i = 0; i < sums.kCount; ++i) sums[i] *= shared.factors[sums.row(i)];
    JO_NO_UNROLL
    for (const auto& weights : shared.weights) {
      if (leaks) {
        add_seen<T, false>(sums, weights, values.tile, key_count,
                           [&](int row) { return shared.seen[row]; });
      } else {
        add_product<T>(sums, weights, values.tile, key_count);
      }
    }
    if (const Progress progress{key + kSide, end}; progress.ends_run()) {
      __syncthreads();
      softmax.end_run(shared, progress.is_last(), args.silu);
      __syncthreads();
      if (!progress.is_first()) totals.scale([&](int i) { return shared.factors[sums.row(i)]; });
      totals.take(sums, progress.is_first(), progress.is_last());
    }
  }
  __syncthreads();
  if (softmax.leads()) shared.factors[query] = args.silu ? 1 : softmax.inverse_total();
  if (softmax.leads() && query < count && job.slice == 0) {
    A* norms = job.queries<A>(args.norms).from(job.first)(query);
    norms[0] = args.silu ? 0 : softmax.peak();
    norms[1] = args.silu ? 0 : softmax.inverse_total();
  }
  write_heads<T, kWidth>(
      job.queries<T>(args.out).template window<kWidth>(job.first, count, job.slice), shared.queries,
      sums, [&](int row) { return shared.factors[row]; });
}

}  // namespace

JO_CUDA_KERNEL(jagged_attention_v1) {
  Attention args(call);
  validate_offsets(stream, args);
  clear_unused_rows(stream, args, true, args.out, args.norms);
  if (suits_warps(args)) return attend_in_warps(stream, args);
  dispatch_tiles(args, [&]<class T, int kWidth>(T, std::integral_constant<int, kWidth>) {
    launch_tiles<T, kWidth, Shared<T, kWidth>>(stream, attend<T, kWidth>, args, true,
                                               greater<int64_t>(args.v.width, 1));
  });
}

}  // namespace jagged::cuda
