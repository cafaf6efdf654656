// The operands of the kernel that copies segments to rows, checked, for every back end.
#pragma once

#include "declared/gather_rows_v1.h"
#include "runtime/batch.h"
#include "runtime/grouping.h"

namespace jagged {

// (table [S, D], grouping) -> [N, D]: each row gets its segment's row of the table, and slack gets
// `fill`.
struct GatherRows {
  Matrix table, out;
  Grouping grouping;
  Fill fill;

  explicit GatherRows(const declared::gather_rows_v1& call)
      : table(call.table.matrix()),
        out(call.out.matrix()),
        grouping(call.grouping.of(out.rows, table.rows)),
        fill(call.fill.fill(out.dtype)) {
    expect(out.has_rows_like(table), "rows of one width and dtype");
  }

  // Whether a batch takes the same rows of each element's table, as a `dim` other than 0 does.
  static bool shares_grouping(const Batch& batch) {
    const Call& call = batch.call();
    return call.inputs.size() >= 2 && batch.varying(call.inputs[1]) == 0 && !batch.has_sums();
  }
};

}  // namespace jagged
