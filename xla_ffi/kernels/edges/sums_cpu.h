// The common case of gather_reduce, with nothing left to decide in its loop: float32 sums and means
// of rows that fill a vector.
#pragma once

#include "kernels/edges/edges_cpu.h"

namespace jagged::cpu {

bool suits_sum_rows(const GatherReduce& args);

// Only the ordering's offsets need be valid. A source out of range is left out, and `degrees` then
// has to give each target's count.
void sum_rows(Pool& pool, const GatherReduce& args, const Ordering& ordering,
              const Lookup& by_position, const Index& degrees);

}  // namespace jagged::cpu
