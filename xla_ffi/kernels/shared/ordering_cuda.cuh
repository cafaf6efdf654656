// Rows in segment order, from offsets or from ids. Every segment kernel starts here.
#pragma once

#include "kernels/shared/row_segments_cuda.cuh"
#include "runtime/cuda/afresh.cuh"

namespace jagged::cuda {

// Segment `s` is positions offsets[s]:offsets[s + 1]; other positions hold slack. Within a segment,
// rows keep their order. A bad id is slack.
struct Ordering {
  Index offsets;
  Index order;  // The row at each position. Without data, positions are rows.
  int64_t positions = 0;
  // Offsets that are not checked may hold anything. Only a sweep follows them, and it checks them.
  bool is_checked = true;
  Faults faults = {};
  bool mirrored = false;  // The last segment comes first, and its last row.

  JO_SHARED int64_t segments() const { return offsets.size - 1; }

  JO_DEVICE int64_t unmirrored(int64_t position) const {
    return mirrored ? positions - 1 - position : position;
  }
  JO_DEVICE int64_t row(int64_t position) const {
    if (!order.data) return unmirrored(position);
    const int64_t own = order[unmirrored(position)];
    return is_within(own, positions) ? own : 0;  // A prepared order may hold anything.
  }
};

// An ordering's offsets as a sweep sees them: in range, mirrored if it is, and level after
// `last_good`.
struct Starts {
  const Ordering& ordering;
  int64_t size, last_good;

  JO_DEVICE int64_t operator[](int64_t i) const {
    const int64_t own =
        afresh(ordering.offsets)[lesser(ordering.mirrored ? size - 1 - i : i, last_good)];
    const int64_t start = is_within(own, ordering.positions) ? own : ordering.positions;
    return ordering.mirrored ? ordering.positions - start : start;
  }
};

// Ids that are not prepared are always sorted: the host cannot know that they are in order without
// waiting.
Ordering group(Stream& stream, const RowSegments& segments);

// For a sweep: offsets are left unchecked.
Ordering group(Stream& stream, const Grouping& grouping);

// A stable sort that records bad ids. They and slack go last, so `order` is a whole permutation.
void sort_by_id(Stream& stream, const RowSegments& ids, const Index& order, const Index& offsets);

}  // namespace jagged::cuda
