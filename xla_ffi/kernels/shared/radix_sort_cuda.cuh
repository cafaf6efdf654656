// A device-wide stable sort of rows by their ids.
#pragma once

#include "kernels/shared/row_segments_cuda.cuh"

namespace jagged::cuda {

// Writes the rows to `order`, and returns their ids in that order. Slack and bad ids go last, as
// the segment after the last.
Index radix_sort(Stream& stream, const RowSegments& ids, const Index& order);

}  // namespace jagged::cuda
