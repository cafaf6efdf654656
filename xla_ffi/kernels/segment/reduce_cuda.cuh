// Writes a `Statistic` from the states of `reduce_segments`.
#pragma once

#include "kernels/segment/fold_cuda.cuh"
#include "kernels/segment/signatures.h"

namespace jagged::cuda {

template <class T>
struct StatisticWriter {
  Statistic statistic;

  template <int kCount, class State>
  JO_DEVICE void write(int64_t segment, int64_t column, int64_t count,
                       const States<State, kCount>& states) const {
    Pack<T, kCount> pack;
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      pack.elements[i] = statistic.fill.as<T>();
      if (count > 0) pack.set(i, states[i].finish(statistic.totals(count)));
    }
    store(statistic.out.as<T>() + segment * statistic.out.width + column, pack);
  }
};

}  // namespace jagged::cuda
