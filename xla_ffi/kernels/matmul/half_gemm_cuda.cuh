// One square tile of a product of halves. Operands pass through a ring of stages, which load while
// an earlier one is multiplied.
#pragma once

#include "kernels/matmul/groups_cuda.cuh"

namespace jagged::cuda {

// Tensor cores round their sums toward 0, so one of many more terms than this would drift. Only
// small tiles have the registers to add up shorter runs.
inline constexpr int kDeepestLargeTile = 16384;

template <class P, int kSide>
class HalfTileProduct {
  using T = typename P::Element;
  using Sums = GroupSums<T, kSide>;
  static constexpr bool kIsSmall = kSide == kGroupRows;
  static constexpr int kDepth = 64, kStages = kIsSmall ? 4 : 3, kStepsInRun = 32;
  using Wide = Swizzled<T, kDepth, kSide>;
  using Tall = Swizzled<T, kSide, kDepth>;

 public:
  static constexpr int kThreads = kSide / kGroupRows * kGroupThreads;
  static constexpr int kResidentBlocks = kIsSmall ? 3 : 2;

  struct Shared {
    union {
      struct {
        std::conditional_t<P::kLeft, Wide, Tall> left;
        std::conditional_t<P::kRight, Tall, Wide> right;
      } stages[kStages];
      Swizzled<T, kSide, kSide> result;
    };
    float bias[kSide];
  };

  static JO_DEVICE void compute(const P& product, int64_t row, int64_t column) {
    const int rows = static_cast<int>(lesser<int64_t>(kSide, product.rows - row));
    const int columns = static_cast<int>(lesser<int64_t>(kSide, product.columns - column));
    Shared& shared = *dynamic_shared<Shared>();
    auto left = product.left.from(row, 0);
    auto right = product.right.from(0, column);
    int64_t unread = product.depth;
    const auto fill = [&](int stage) {
      if (unread > 0) {
        const int depth = static_cast<int>(lesser<int64_t>(kDepth, unread));
        shared.stages[stage].left.template fill<kThreads>(left.window(rows, depth));
        shared.stages[stage].right.template fill<kThreads>(right.window(depth, columns));
        left = left.from(0, kDepth);
        right = right.from(kDepth, 0);
      }
      unread -= kDepth;
      commit_copies();
    };
    if (threadIdx.x < kSide) shared.bias[threadIdx.x] = product.bias_at(column + threadIdx.x);

    Sums sums, totals;
    const auto steps = static_cast<int>(ceil_div(product.depth, kDepth));
    JO_NO_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) fill(stage);
    JO_NO_UNROLL
    for (int step = 0, stage = 0, spare = kStages - 1; step < steps; ++step) {
      wait_for_tiles<kStages - 2>();
      __syncthreads();
      start_products(sums);
      sums.template multiply<P::kLeft, !P::kRight>(shared.stages[stage].left,
                                                   shared.stages[stage].right);
      fill(spare);
      finish_products(sums);
      spare = stage;
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (kIsSmall && (step + 1) % kStepsInRun == 0) {
        JO_UNROLL
        for (int i = 0; i < Sums::kCount; ++i) totals[i] += sums[i], sums[i] = 0;
      }
    }
    __syncthreads();
    JO_UNROLL
    for (int i = 0; i < Sums::kCount; ++i) {
      sums[i] = (kIsSmall ? totals[i] + sums[i] : sums[i]) + shared.bias[sums.column(i)];
    }
    auto out = product.out.from(row, column).window(rows, columns);
    if (!P::kLeft) out.dtype = kStoredAs<T>;
    sums.write(out, 0, shared.result);
  }
};

}  // namespace jagged::cuda
