// The signature of the kernel that moves the rows that a mask keeps.
#pragma once

#include "kernels/keys.h"

namespace jagged {

// (values [N, D], places [N], offsets [S + 1]) -> [capacity, D], from the results of `MaskPlan`:
// each row goes to its place, if that is inside the result. Rows from the last offset on are 0.
struct CompactRows {
  Matrix values, out;
  Index places, offsets;

  explicit CompactRows(const Call& call)
      : values(call.input(0).matrix()),
        out(call.output(0).matrix()),
        places(call.input(1).index()),
        offsets(call.input(2).index()) {
    expect(out.has_rows_like(values), "rows of one width and dtype");
    expect(places.size == values.rows && offsets.size > 0, "a place for each row, and an offset");
  }

  JO_SHARED int64_t kept() const {
    return lesser(greater<int64_t>(offsets[offsets.size - 1], 0), out.rows);
  }
};

}  // namespace jagged
