// Finds the segments of rows, from valid offsets.
#pragma once

#include "runtime/cuda/kernel.cuh"

namespace jagged::cuda {

// The last entry in (low, high] that is at most `row`, or `low` if there is none.
JO_DEVICE int64_t last_start_between(const Index& offsets, int64_t low, int64_t high, int64_t row) {
  while (low < high) {
    const int64_t middle = (low + high + 1) >> 1;
    if (offsets[middle] <= row) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// The segments that some neighbouring rows lie in. A search among them is short.
struct SegmentWindow {
  Index offsets;
  int64_t low, high;

  // -1 for slack.
  JO_DEVICE int64_t segment_of(int64_t row) const {
    const int64_t segment = last_start_between(offsets, low, high, row);
    return segment == offsets.size - 1 ? -1 : segment;
  }
};

// The window of rows begin:end. A whole block calls this, with a barrier before it does so again.
static JO_DEVICE SegmentWindow block_window(const Index& offsets, int64_t begin, int64_t end) {
  __shared__ int64_t bounds[2];
  if (threadIdx.x < 2) {
    const int64_t row = threadIdx.x == 0 ? begin : end - 1;
    bounds[threadIdx.x] = last_start_between(offsets, -1, offsets.size - 1, row);
  }
  __syncthreads();
  return {offsets, bounds[0], bounds[1]};
}

}  // namespace jagged::cuda
