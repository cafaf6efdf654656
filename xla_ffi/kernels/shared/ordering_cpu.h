// Rows in segment order, from offsets or from ids. Every segment kernel starts here.
#pragma once

#include "runtime/cpu/memory.h"
#include "runtime/grouping.h"

namespace jagged::cpu {

// Segment `s` is positions offsets[s]:offsets[s + 1]; other positions hold slack. Within a segment,
// rows keep their order.
struct Ordering {
  Index offsets;
  Index order;  // The row at each position. Without data, positions are rows.
  int64_t positions = 0;
  ScratchIndex own_offsets, own_order;

  int64_t segments() const { return offsets.size - 1; }
  JO_SHARED int64_t row(int64_t position) const { return order.data ? order[position] : position; }
};

// Validates the grouping, and sorts it only if it is ids that are out of order and not prepared.
Ordering group(Pool& pool, const Grouping& grouping);

// Whether ids never decrease, with all slack at the end.
bool is_sorted(Pool& pool, const Grouping& ids);

// For ids that `is_sorted`: the number of rows before those of `segment`.
int64_t first_row_from(const Grouping& ids, int64_t segment);

// A stable counting sort of valid ids. Slack goes last, so `order` is a whole permutation.
void sort_by_id(Pool& pool, const Grouping& ids, const Index& order, const Index& offsets);

// The same for ids that are not validated, and may well be in order.
void write_ordering(Pool& pool, const Grouping& ids, const Index& order, const Index& offsets);

// Writes `fill` over the slack rows of a row-shaped result.
void fill_slack(Pool& pool, const Ordering& ordering, const Matrix& out, const Fill& fill = {});

}  // namespace jagged::cpu
