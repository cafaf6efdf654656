// Whole-array checks for bad data. They record the first bad position.
#pragma once

#include "runtime/cuda/kernel.cuh"
#include "runtime/grouping.h"

namespace jagged::cuda {

// A copy of `offsets` that lies in [0, rows] and never decreases, so that no kernel can stray by
// it. Good offsets are unchanged, and a segment that ends at a bad one is empty.
Index valid_offsets(Stream& stream, const Index& offsets, int64_t rows, std::string_view name);

// Records bad ids. Kernels still have to take any id outside [0, segments) as slack.
void validate_ids(Stream& stream, const Grouping& ids);

}  // namespace jagged::cuda
