// How rows are assigned to segments.
#pragma once

#include <string_view>

#include "runtime/fault.h"
#include "runtime/views.h"

namespace jagged {

struct Grouping {
  enum Kind {
    kOffsets,
    kIds,     // An id for each row; any that is out of range marks slack.
    kPadded,  // Only -1 marks slack; any other id out of range is bad data.
    kStrict,  // Any id out of range is bad data.
  };

  Index array;
  Kind kind = kOffsets;
  int64_t rows = 0;
  int64_t segments = 0;
  std::string_view name;  // For messages: the op and its argument.

  JO_SHARED bool is_offsets() const { return kind == kOffsets; }

  JO_SHARED bool is_slack(int64_t id) const {
    return kind == kIds ? !is_within(id, segments) : kind == kPadded && id == -1;
  }

  JO_SHARED Fault check_id(int64_t row, int64_t id) const {
    return is_slack(id) ? Fault{} : check_index(row, id, segments);
  }
};

// The last segment that starts at or before `row`, or -1. Any offsets give a result in
// [-1, offsets.size), so a search through bad ones is safe.
JO_SHARED int64_t last_start_at_or_before(const Index& offsets, int64_t row) {
  int64_t low = 0, high = offsets.size;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (offsets[middle] <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low - 1;
}

}  // namespace jagged
