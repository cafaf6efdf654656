// Rows in segment order, from offsets or from ids. Every segment kernel starts here.
#pragma once

#include "kernels/keys.h"
#include "runtime/cpu/memory.h"

namespace jagged::cpu {

// Segment `s` is positions offsets[s]:offsets[s + 1]; other positions hold slack. Within a segment,
// rows keep their order.
struct Grouping {
  Index offsets;
  Index order;  // The row at each position. Without data, positions are rows.
  int64_t positions = 0;
  ScratchIndex own_offsets, own_order;

  int64_t segments() const { return offsets.size - 1; }
  JO_SHARED int64_t row(int64_t position) const { return order.data ? order[position] : position; }
};

// Validates the keys, and sorts them only if they are ids that are out of order.
Grouping group(Pool& pool, const Keys& keys);

// Whether ids never decrease, with all slack at the end.
bool is_sorted(Pool& pool, const Keys& ids);

// A stable counting sort of valid ids. Slack goes last, so `order` is a whole permutation.
void sort_by_id(Pool& pool, const Keys& ids, const Index& order, const Index& offsets);

// Writes `fill` over the slack rows of a row-shaped result.
void fill_slack(Pool& pool, const Grouping& grouping, const Matrix& out, const Fill& fill = {});

}  // namespace jagged::cpu
