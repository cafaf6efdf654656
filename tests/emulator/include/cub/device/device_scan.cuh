// Stands in for CUB's header of this name.
#pragma once

#include <vector>

#include "cuda_runtime.h"

#define CUB_VERSION 300000

namespace cub {

struct DeviceScan {
  // Writes from the last to the first, as CUB promises no order.
  template <class In, class Out, class Combine, class T>
  static cudaError_t ExclusiveScan(void* spare, size_t& bytes, In in, Out out, Combine combine,
                                   T total, int64_t count, cudaStream_t) {
    emulator::count_launches(2);
    memset(spare, 0xff, bytes);
    std::vector<T> totals;
    for (int64_t i = 0; i < count; total = combine(total, in[i++])) totals.push_back(total);
    while (count-- > 0) out[count] = totals[count];
    return cudaSuccess;
  }
};

}  // namespace cub
