// Most short products stay in range, and the processor's own flags say whether they have.
#pragma once

#include <cfenv>

#include "kernels/segment/reduce_cpu.h"

namespace jagged::cpu {

inline void watch_range() { std::feclearexcept(FE_OVERFLOW | FE_UNDERFLOW); }
inline bool has_left_range() { return std::fetestexcept(FE_OVERFLOW | FE_UNDERFLOW); }

// Multiplies short segments plainly, and leaves to `careful` the long ones and any run that leaves
// the range.
std::unique_ptr<Pass> plainly_first(const Ordering& ordering, const Matrix& data,
                                    const Statistic& product, std::unique_ptr<Pass> careful);

}  // namespace jagged::cpu
