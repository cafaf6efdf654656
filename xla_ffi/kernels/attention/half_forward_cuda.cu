// The forward pass of attention in half types, on tensor cores, in the manner of FlashAttention-2.
// For one head of one segment, with queries Q [n, D], keys K [m, D] and values V [m, E],
//
//   out = softmax(modifiers(scale * Q @ K.T), over the keys that the mask allows) @ V
//
// or with SiLU in place of the softmax. A block holds 64 queries of one KV head, 16 in each of its
// four warps, and loops over tiles of 64 keys, or over one split of them, with an online softmax.
#include "kernels/attention/half_modifiers_cuda.cuh"

namespace jagged::cuda {
namespace {

// Tiles of keys and of values alternate in a ring of three buffers, so each has a whole iteration
// in which to load.
template <class T, int kWidth>
struct Shared {
  HalfTile<T, kWidth> queries, ring[3];
  TileLoop loop;
  HeadLines lines;
  RunTotals<T> totals;
};

// The online softmax of a thread's two queries.
struct OnlineSoftmax {
  float row_maxes[2] = {initial_row_max<float>(), initial_row_max<float>()};
  double totals[2] = {};  // The row sums, over only the keys that this thread holds.

  // Turns scores into unnormalised weights, and rescales the earlier sums to the new row max.
  template <class T, int kWidth>
  JO_DEVICE void weigh(Scores<T>& scores, WarpSums<T, kWidth>& sums) {
    float new_maxes[2] = {row_maxes[0], row_maxes[1]}, added[2] = {}, rescales[2];
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      new_maxes[scores.side(i)] = fmaxf(new_maxes[scores.side(i)], scores[i]);
    }
    JO_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float new_max =
          across_row(new_maxes[side], [](float a, float b) { return fmaxf(a, b); });
      rescales[side] = power_of_two((row_maxes[side] - new_max) * kLog2E);
      row_maxes[side] = new_max;
    }
    JO_UNROLL
    for (int i = 0; i < scores.kCount; ++i) {
      scores[i] = power_of_two((scores[i] - row_maxes[scores.side(i)]) * kLog2E);
      added[scores.side(i)] += scores[i];
    }
    JO_UNROLL
    for (int side = 0; side < 2; ++side) totals[side] = totals[side] * rescales[side] + added[side];
    JO_UNROLL
    for (int i = 0; i < sums.kCount; ++i) sums[i] *= rescales[sums.side(i)];
  }
};

template <class T, int kWidth, bool kModified>
__global__ void __launch_bounds__(kThreads, kWidth == 64 && !kModified ? 3 : 2)
    attend_halves(Attention args, AttentionGrid grid) {
  const AttentionJob job(args, grid, true);
  if (job.first >= job.segment.queries()) return;
  auto& shared = *dynamic_shared<Shared<T, kWidth>>();
  const int first = static_cast<int>(job.first);
  const auto keys = all_keys<T>(job, args.k), values = all_keys<T>(job, args.v);
  const BlockLines<true> block_lines(job);
  const ThreadMask thread_mask(block_lines);
  if (threadIdx.x == 0) {
    shared.loop = TileLoop::of(block_lines, job.part);
    if (kModified) shared.lines = HeadLines::of(job);
    shared.totals = job.totals<T, kWidth>(grid.totals[0], args.out, true, block_lines.count());
  }
  __syncthreads();
  const auto& tiles = shared.loop.tiles;
  if (tiles.count == 0) return;
  shared.queries.template fill<kThreads>(all_queries<T>(job, args.q), first);
  shared.ring[0].template fill<kThreads>(keys, tiles[0]);
  commit_copies();
  shared.ring[1].template fill<kThreads>(values, tiles[0]);
  commit_copies();

  const auto scale = static_cast<float>(args.scale);
  WarpSums<T, kWidth> sums;
  OnlineSoftmax softmax;
  float maxes_of_totals[2] = {};
  JO_NO_UNROLL
  for (int tile = 0, turn = 0; tile < tiles.count; ++tile, turn = (turn + 2) % 3) {
    auto &key_tile = shared.ring[turn], &value_tile = shared.ring[(turn + 1) % 3];
    const bool has_next = tile + 1 < tiles.count, is_masked = shared.loop.is_masked(tiles[tile]);
    wait_for_copies<1>();
    __syncthreads();
    if (has_next) shared.ring[(turn + 2) % 3].template fill<kThreads>(keys, tiles[tile + 1]);
    commit_copies();
    Scores<T> scores;
    scores.add_dots(shared.queries, key_tile);

    uint32_t kept = 0;  // A bit for each weight that dropout keeps.
    if constexpr (kModified) {
      TileModifiers<true> modifiers(args, shared.lines, first, tiles[tile]);
      modifiers.apply(scores, [&](int i, const ModifiedScore& modified) {
        scores[i] = modified.score;
        kept |= uint32_t{modified.is_kept} << i;
      });
    } else {
      JO_UNROLL
      for (int i = 0; i < scores.kCount; ++i) scores[i] = scaled_score(scores[i], scale);
    }
    if (args.silu) {
      JO_UNROLL
      for (int i = 0; i < scores.kCount; ++i) scores[i] *= quick_sigmoid(scores[i]);
    }
    if (is_masked) {
      const float hidden = args.silu ? 0 : lowest<float>();
      thread_mask.mask(tiles[tile], [&](int i) { scores[i] = hidden; });
    }
    if (!args.silu) softmax.weigh(scores, sums);
    if (kModified && args.modifiers.dropout) {
      const auto factor = static_cast<float>(args.modifiers.dropout.factor);
      JO_UNROLL
      for (int i = 0; i < scores.kCount; ++i) scores[i] *= kept >> i & 1 ? factor : 0;
    }
    // The weights' rounding residuals are multiplied by V too, so that the result is still
    // effectively rounded only once.
    RegisterOperand<T> weights, residuals;
    JO_UNROLL
    for (int i = 0; i < scores.kCount; i += 2) {
      weights.set(i, scores[i], scores[i + 1]);
      residuals.set(i, scores[i] - weights[i], scores[i + 1] - weights[i + 1]);
    }

    wait_for_copies<1>();
    if (__syncthreads_or(is_masked && thread_copied_non_finite(value_tile))) {
      take_out_non_finite(sums, weights, value_tile, thread_mask.of_tile(tiles[tile]));
    }
    if (has_next) key_tile.template fill<kThreads>(values, tiles[tile + 1]);
    commit_copies();
    sums.add_lines(value_tile, weights, residuals);

    if (tiles.ends_run(tile)) {
      const float rescales[] = {power_of_two((maxes_of_totals[0] - softmax.row_maxes[0]) * kLog2E),
                                power_of_two((maxes_of_totals[1] - softmax.row_maxes[1]) * kLog2E)};
      RunTotals<T>(shared.totals).take(sums, tiles, tile, [&](int i) {
        return rescales[sums.side(i)];
      });
      maxes_of_totals[0] = softmax.row_maxes[0];
      maxes_of_totals[1] = softmax.row_maxes[1];
    }
  }

  const Heads<float> stats = job.results<float>(args.stats);
  float factors[2];
  JO_UNROLL
  for (int side = 0; side < 2; ++side) {
    const float total = across_row(static_cast<float>(softmax.totals[side]));
    const float inverse = total == 0 ? 0 : 1 / total;
    factors[side] = args.silu ? 1 : inverse;
    const int query = first + sums.row(2 * side);
    if (lane_index() % 4 == 0 && query < job.segment.queries()) {
      stats(query)[0] = args.silu ? 0 : softmax.row_maxes[side];
      stats(query)[1] = inverse;
    }
  }
  JO_UNROLL
  for (int i = 0; i < sums.kCount; ++i) sums[i] *= factors[sums.side(i)];
  shared.queries.template write<kThreads>(sums, all_queries(job, job.results<T>(args.out)), first);
}

}  // namespace

void launch_half_forward(Stream& stream, const Attention& args, const AttentionPass& pass) {
  dispatch_halves(args, [&]<class T, int kWidth, bool kModified>(HalfForm<T, kWidth, kModified>) {
    pass.launch<T, Shared<T, kWidth>>(stream, attend_halves<T, kWidth, kModified>, args, kSide,
                                      kWidth, kThreads);
  });
}

}  // namespace jagged::cuda
