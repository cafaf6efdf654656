// Stands in for CUB's header of this name.
#pragma once

#include <vector>

#include "cuda_runtime.h"

namespace cub {

struct DeviceRadixSort {
  template <class Key, class Value, class Count>
  static cudaError_t SortPairs(void* spare, size_t& bytes, const Key* keys, Key* sorted_keys,
                               const Value* values, Value* sorted_values, Count count,
                               int first_bit, int end_bit, cudaStream_t) {
    // Its counts, their scan, and for each digit a fill and a pass.
    emulator::count_launches(4 + (end_bit - first_bit + 7) / 8 * 2);
    memset(spare, 0xff, bytes);
    std::vector<int> order(count);
    emulator::order_by_bits(keys, sizeof(Key), count, first_bit, end_bit, order.data());
    for (Count i = 0; i < count; ++i) {
      sorted_keys[i] = keys[order[i]];
      sorted_values[i] = values[order[i]];
    }
    return cudaSuccess;
  }
};

}  // namespace cub
