// The forward pass of attention on CUDA, for every dtype, width and option. Half types with heads
// of up to 128 go to half_forward_cuda.cu instead.
//
// For one head of one segment, with queries Q [n, D], keys K [m, D] and values V [m, E],
//
//   out = softmax(modifiers(scale * Q @ K.T), over the keys that the mask allows) @ V
//
// or with SiLU in place of the softmax. A block holds one tile of queries of one KV head, and loops
// over tiles of keys with an online softmax. Scores pass through shared memory. If that gives too
// few blocks, the keys are split among blocks too (split-KV), and a further launch merges them.
#include <algorithm>

#include "kernels/attention/halves_cuda.cuh"

// The number of blocks that fills a large GPU. The emulator sets fewer.
#ifndef JO_ATTENTION_BLOCKS
#define JO_ATTENTION_BLOCKS 512
#endif

namespace jagged::cuda {
namespace {

template <class T, int kWidth>
struct Shared {
  static constexpr int kSide = kHeads<T, kWidth>;

  HeadTile<T, kWidth> queries, keys, values;
  Tile<Accum<T>, kSide, kSide> scores;
  // Tensor cores take weights in a half type. A second tile holds their rounding residuals, so that
  // the result is still effectively rounded only once.
  Tile<T, kSide, kSide> weights[kIsHalf<T> ? 2 : 1];
  Accum<T> factors[kSide];
  uint64_t seen[kSide];
};

// One query's online softmax, which a few adjacent threads compute together.
template <class T, int kWidth>
class OnlineSoftmax {
  using A = Accum<T>;
  using Line = QueryLine<T, kWidth>;

 public:
  // Turns the query's scores into unnormalised weights. Stores in `factors` the factor that
  // rescales the sums of earlier keys to the new row max.
  JO_DEVICE void weigh(Shared<T, kWidth>& shared, const Line& line, A kept_factor, bool silu) {
    const A* scores = shared.scores[Line::query()];
    A row_max = row_max_, total = 0;
    JO_UNROLL
    for (int i = 0; i < Line::kEach; ++i) {
      if (line.seen >> Line::key(i) & 1) row_max = max(row_max, scores[Line::key(i)]);
    }
    row_max = warp_reduce(row_max, [](A a, A b) { return max(a, b); }, Line::kThreads);
    JO_UNROLL
    for (int i = 0; i < Line::kEach; ++i) {
      const int key = Line::key(i);
      const A score = scores[key];
      A weight = !(line.seen >> key & 1) ? 0
                 : silu                  ? score * sigmoid(score)
                                         : exponential(score - row_max);
      total += weight;
      weight *= line.kept >> key & 1 ? kept_factor : 0;
      const T rounded = shared.weights[0][Line::query()][key] = narrow<T>(weight);
      if constexpr (kIsHalf<T>)
        shared.weights[1][Line::query()][key] = narrow<T>(weight - widen(rounded));
    }
    const A rescale = silu ? 1 : exponential(row_max_ - row_max);
    row_sum_ = row_sum_ * rescale + warp_reduce(total, Plus{}, Line::kThreads);
    row_max_ = row_max;
    if (Line::leads()) shared.factors[Line::query()] = rescale;
  }

  // Ends a run of keys. Stores in `factors` the factor that rescales the totals of earlier runs.
  JO_DEVICE void end_run(Shared<T, kWidth>& shared, bool is_last, bool silu) {
    const A rescale = silu ? 1 : exponential(earlier_max_ - row_max_);
    earlier_row_sum_ = earlier_row_sum_ * rescale + row_sum_;
    earlier_max_ = row_max_;
    row_sum_ = is_last ? static_cast<A>(earlier_row_sum_) : 0;
    if (Line::leads()) shared.factors[Line::query()] = rescale;
  }

  JO_DEVICE A row_max() const { return row_max_; }
  JO_DEVICE A inverse_row_sum() const { return row_sum_ == 0 ? 0 : 1 / row_sum_; }

 private:
  A row_max_ = initial_row_max<A>(), row_sum_ = 0, earlier_max_ = row_max_;
  double earlier_row_sum_ = 0;
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kBlockThreads, 1) attend(Attention args, AttentionGrid grid) {
  using A = Accum<T>;
  constexpr int kSide = kHeads<T, kWidth>;
  const AttentionJob job(args, grid, true);
  const int count = heads_from<T, kWidth>(job.first, max(job.first, job.segment.queries()));
  if (count == 0) return;
  auto& shared = *dynamic_shared<Shared<T, kWidth>>();
  HeadCache<T, kWidth> queries(shared.queries, job.queries<T>(args.q));
  HeadCache<T, kWidth> keys(shared.keys, job.keys<T>(args.k)),
      values(shared.values, job.keys<T>(args.v));
  Sums<T, kSide, kWidth, false, false> sums;
  OnlineSoftmax<T, kWidth> softmax;
  using Line = QueryLine<T, kWidth>;
  const int query = Line::query();
  const Interval tile_queries{job.first, job.first + count},
      by_all = job.segment.keys_seen_by_all(tile_queries);
  const auto tiles =
      TileRange<int64_t, kSide>::over(job.segment.keys_seen_by_any(tile_queries), job.part);
  for (int64_t tile = 0; tile < tiles.count; ++tile) {
    const int64_t key = tiles[tile];
    const int key_count = heads_from<T, kWidth>(key, job.segment.keys);
    Sums<T, kSide, kSide, false, true> scores;
    for (int slice = 0; slice == 0 || keys.columns(slice) > 0; ++slice) {
      __syncthreads();
      queries.hold(job.first, count, slice);
      keys.hold(key, key_count, slice);
      values.hold(key, key_count, job.slice);
      __syncthreads();
      add_product<T>(scores, queries.tile, keys.tile, keys.columns(slice));
    }
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      shared.scores[scores.row(i)][scores.column(i)] = scores[i] * static_cast<A>(args.scale);
    }
    __syncthreads();
    const Line line(args, job, tile_queries, key, [&](int at, A bias) {
      A& score = shared.scores[query][at];
      const auto cap = static_cast<A>(args.modifiers.softcap);
      score = (args.modifiers.softcap != 0 ? soft_cap(score, cap).score : score) + bias;
    });
    if (Line::leads()) shared.seen[query] = line.seen;
    softmax.weigh(shared, line, static_cast<A>(args.modifiers.dropout.factor), args.silu);
    const bool masks_non_finite =
        __syncthreads_or(!by_all.covers({key, key + key_count}) && has_non_finite(values.tile));
    JO_UNROLL
    for (int i = 0; i < sums.kCount; ++i) sums[i] *= shared.factors[sums.row(i)];
    JO_NO_UNROLL
    for (const auto& weights : shared.weights) {
      if (masks_non_finite) {
        add_seen<T, false>(sums, weights, values.tile, key_count,
                           [&](int row) { return shared.seen[row]; });
      } else {
        add_product<T>(sums, weights, values.tile, key_count);
      }
    }
    if (tiles.ends_run(tile)) {
      __syncthreads();
      softmax.end_run(shared, tile + 1 == tiles.count, args.silu);
      __syncthreads();
      job.totals<T, kWidth>(grid.totals[0], args.out, true, count)
          .take(sums, tiles, tile, [&](int i) { return shared.factors[sums.row(i)]; });
    }
  }
  __syncthreads();
  if (Line::leads()) shared.factors[query] = args.silu ? 1 : softmax.inverse_row_sum();
  if (Line::leads() && query < count && job.slice == 0) {
    A* stats = job.results<A>(args.stats).from(job.first)(query);
    stats[0] = args.silu ? 0 : softmax.row_max();
    stats[1] = args.silu ? 0 : softmax.inverse_row_sum();
  }
  write_heads<T, kWidth>(
      job.results<T>(args.out).template window<kWidth>(job.first, count, job.slice), shared.queries,
      sums, [&](int row) { return shared.factors[row]; });
}

void attend_split_kv(Stream& stream, const Attention& args, int parts) {
  const AttentionPass pass{true, {args.out, {}}, parts};
  if (suits_half_kernels(args)) return launch_half_forward(stream, args, pass);
  dispatch_tiles(args, [&]<class T, int kWidth>(T, std::integral_constant<int, kWidth>) {
    pass.launch<T, Shared<T, kWidth>>(stream, attend<T, kWidth>, args, kHeads<T, kWidth>, kWidth,
                                      kBlockThreads);
  });
}

// Split-KV: if the tiles of queries alone would not fill the device, as in decoding, each tile's
// keys are divided among several blocks.
int count_kv_splits(const Attention& args) {
  constexpr int64_t kMinSplitKeys = 256, kMaxSplits = 128;
  const int64_t tiles = (args.q.count * args.group / kSide + args.segments()) * args.k.rows;
  if (tiles == 0) return 1;
  const int64_t keys = min(args.k.count, args.left + args.right + args.q.count);
  return static_cast<int>(
      std::clamp<int64_t>(min(JO_ATTENTION_BLOCKS / tiles, keys / kMinSplitKeys), 1, kMaxSplits));
}

}  // namespace

JO_CUDA_KERNEL(jagged_attention_v2) {
  Attention args(call);
  validate(stream, args);
  if (const int count = count_kv_splits(args); count == 1) {
    clear_unused_rows(stream, args, true, args.out, args.stats);
    attend_split_kv(stream, args, 1);
  } else {
    Attention parts = args;
    for (Stack* result : {&parts.out, &parts.stats}) {
      const int bytes = bytes_of(result->dtype = args.sum_dtype());
      result->data = stream.reserve(count * result->span(), bytes);
      stream.set_bytes(result->data, 0, count * result->span() * bytes);
    }
    attend_split_kv(stream, parts, count);
    merge_kv_splits(stream, args, parts, count);
  }
  write_lse(stream, args);
}

}  // namespace jagged::cuda
