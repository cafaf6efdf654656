// Sorting within segments, as two device-wide stable sorts: by value, and then by segment. That
// costs the same for any lengths, which the host could not learn without waiting.
#pragma once

#include "kernels/shared/row_segments_cuda.cuh"

namespace jagged::cuda {

// Segment `s` is positions offsets[s]:offsets[s + 1], from 0 on, and slack follows.
struct SortedRows {
  Index offsets;
  Index by_value, segments_by_value;  // Rows in the order of their values, and their segments.
  Index order;                        // For each position, its place in those two.

  JO_DEVICE int64_t live() const { return offsets[offsets.size - 1]; }
  JO_DEVICE int64_t row(int64_t position) const { return by_value[order[position]]; }
  JO_DEVICE int64_t segment(int64_t position) const { return segments_by_value[order[position]]; }
};

SortedRows sort_segments(Stream& stream, const Matrix& data, const Grouping& grouping,
                         bool descending);

template <class Body>
__global__ void __launch_bounds__(kBlockThreads, 2) rows_kernel(RowSegments segments, Body body) {
  const int64_t begin = int64_t{blockIdx.x} * kBlockThreads, rows = segments.grouping.rows;
  const auto segment_of = segments.for_rows(begin, lesser(rows, begin + kBlockThreads));
  const int64_t row = global_thread();
  if (row < rows) body(row, segment_of(row));
}

// Calls `body(row, segment)` in a thread of its own for each row. Slack has the segment -1.
template <class Body>
void for_each_row(Stream& stream, const RowSegments& segments, const Body& body) {
  stream.launch(rows_kernel<Body>, {ceil_div(segments.grouping.rows, kBlockThreads)}, segments,
                body);
}

}  // namespace jagged::cuda
