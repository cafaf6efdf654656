#pragma once

#include "kernels/segment/fold_cpu.h"
#include "kernels/segment/packed_cpu.h"
#include "kernels/segment/passes_cpu.h"
#include "kernels/segment/signatures.h"

namespace jagged::cpu {

// Reduces the rows of `data` that `ordering.order` names.
std::unique_ptr<Pass> reduction_pass(const Ordering& ordering, const Matrix& data,
                                     const Statistic& statistic);

// Writes `columns` of a statistic's row at `to`.
template <class T, class State>
JO_SHARED void write_statistic(const Statistic& statistic, Columns<T> columns, T* to, int64_t count,
                               const State* states) {
  if (count == 0) {
    const Vec<T> fill = splat<T>(widen(statistic.fill.as<T>()));
    columns.write(to, [&](int64_t, int64_t) { return fill; });
  } else {
    const Totals totals = statistic.totals(count);
    columns.write(to,
                  [&](int64_t vector, int64_t) JO_INLINE { return states[vector].finish(totals); });
  }
}

}  // namespace jagged::cpu
