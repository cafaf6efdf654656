// Rows in segment order, from offsets or from ids. Every segment kernel starts here.
#pragma once

#include "kernels/shared/row_segments_cuda.cuh"

namespace jagged::cuda {

// Segment `s` is positions offsets[s]:offsets[s + 1]; other positions hold slack. Within a segment,
// rows keep their order. The offsets are valid whatever the grouping was, and a bad id is slack.
struct Ordering {
  Index offsets;
  Index order;  // The row at each position. Without data, positions are rows.
  int64_t positions = 0;
  bool mirrored = false;

  JO_SHARED int64_t segments() const { return offsets.size - 1; }

  JO_DEVICE int64_t row(int64_t position) const {
    if (mirrored) position = positions - 1 - position;
    return order.data ? order[position] : position;
  }
};

// Ids are always sorted: the host cannot know that they are in order without waiting.
Ordering group(Stream& stream, const RowSegments& segments);

inline Ordering group(Stream& stream, const Grouping& grouping) {
  return group(stream, RowSegments::checked(stream, grouping));
}

// The same ordering from its end: the last segment comes first, and its last row.
Ordering mirror(Stream& stream, const Ordering& ordering);

// A stable sort that records bad ids. They and slack go last, so `order` is a whole permutation.
void sort_by_id(Stream& stream, const Grouping& ids, const Index& order, const Index& offsets);

}  // namespace jagged::cuda
