// How rows are assigned to segments.
#pragma once

#include <string_view>

#include "runtime/fault.h"
#include "runtime/views.h"

namespace jagged {

// What was worked out from ids beforehand. Its sizes are right, but it may hold anything.
struct Prepared {
  Index order = {}, offsets = {};  // Those of a stable sort by id, with slack last.
  Index outside =
      {};  // The first row whose id is out of range, and the first where that is not -1.
  // For one end of edges, in place of `outside`: the other end at each position, or -1; and for
  // each segment, how many of those are not -1.
  Index neighbors = {}, degrees = {};
  bool has_edges = false;

  JO_SHARED explicit operator bool() const { return offsets.size > 0; }
};

// Summed over an order's rows, less the same over its positions, this is 0 for a permutation. Any
// other order would leave rows of a result unwritten.
JO_SHARED uint32_t scrambled(int64_t number) {
  const uint32_t product = static_cast<uint32_t>(number) * 0x9e3779b1u;
  return product ^ (product >> 15);
}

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
  Prepared prepared = {};

  JO_SHARED bool is_offsets() const { return kind == kOffsets; }

  JO_SHARED bool is_slack(int64_t id) const {
    return kind == kIds ? !is_within(id, segments) : kind == kPadded && id == -1;
  }

  JO_SHARED Fault check_id(int64_t row, int64_t id) const {
    return is_slack(id) ? Fault{} : check_index(row, id, segments);
  }

  // For prepared ids: the first that is bad data.
  JO_SHARED Fault recorded_fault() const {
    const int64_t row = kind == kIds ? -1 : prepared.outside[kind == kPadded];
    return is_within(row, rows) ? check_id(row, array[row]) : Fault{};
  }

  // Other ids for the same rows, of which any out of range is slack.
  Grouping with_ids(const Index& ids) const { return {ids, kIds, rows, segments, name}; }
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
