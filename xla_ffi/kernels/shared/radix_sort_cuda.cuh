// A stable sort of rows by their ids.
#pragma once

#include "kernels/shared/row_segments_cuda.cuh"

namespace jagged::cuda {

JO_DEVICE int64_t own_element() { return blockIdx.y * gridDim.z + blockIdx.z; }

// Elements of a batch that are sorted as one list each have their own range of keys.
struct SortedIds {
  Index keys;
  int64_t keys_each;

  JO_SHARED int64_t size() const { return keys.size; }
  JO_DEVICE int64_t operator[](int64_t i) const { return keys[i] - own_element() * keys_each; }
};

// Writes the rows to `order`, and returns their ids in that order. Slack and bad ids go last, as
// the segment after the last.
SortedIds radix_sort(Stream& stream, const RowSegments& ids, const Index& order);

}  // namespace jagged::cuda
