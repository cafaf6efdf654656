// Whole-array checks for bad data. Each throws for the first bad position.
#pragma once

#include "kernels/keys.h"
#include "runtime/pool.h"

namespace jagged::cpu {

// Offsets lie in [0, rows] and never decrease.
void validate_offsets(Pool& pool, const Index& offsets, int64_t rows, std::string_view name);

void validate_keys(Pool& pool, const Keys& keys);

}  // namespace jagged::cpu
