// Stands in for CUB's header of this name.
#pragma once

#include <algorithm>

#include "cuda_runtime.h"

namespace cub {

template <class Key, int kThreads, int kEach, class Value, int kDigitBits>
class BlockRadixSort {
 public:
  struct TempStorage {
    Key keys[kThreads * kEach];
    Value values[kThreads * kEach];
    int order[kThreads * kEach];
  };

  explicit BlockRadixSort(TempStorage& shared) : shared_(shared) {}

  // A thread gives neighbouring items, and gets ones that lie `kThreads` apart.
  void SortBlockedToStriped(Key (&keys)[kEach], Value (&values)[kEach], int first_bit,
                            int end_bit) {
    if (blockDim.x != kThreads) emulator::fail("a block sort for another size of block");
    std::copy_n(keys, kEach, shared_.keys + threadIdx.x * kEach);
    std::copy_n(values, kEach, shared_.values + threadIdx.x * kEach);
    __syncthreads();
    if (threadIdx.x == 0) {
      emulator::order_by_bits(shared_.keys, sizeof(Key), kThreads * kEach, first_bit, end_bit,
                              shared_.order);
    }
    __syncthreads();
    for (int i = 0; i < kEach; ++i) {
      const int from = shared_.order[i * kThreads + threadIdx.x];
      keys[i] = shared_.keys[from];
      values[i] = shared_.values[from];
    }
  }

 private:
  TempStorage& shared_;
};

}  // namespace cub
