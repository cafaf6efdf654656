// A stable sort within segments.
#pragma once

#include "kernels/shared/ordering_cuda.cuh"

namespace jagged::cuda {

// The grouping's ordering, with each segment's rows in the order of their values in `data`.
Ordering sort_segments(Stream& stream, const Matrix& data, const Grouping& grouping,
                       bool descending);

}  // namespace jagged::cuda
