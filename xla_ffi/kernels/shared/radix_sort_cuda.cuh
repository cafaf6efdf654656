// A device-wide stable sort of rows by unsigned keys.
#pragma once

#include "runtime/cuda/kernel.cuh"

namespace jagged::cuda {

// Writes `rows` to `sorted_rows`, another array of the same size, in the order of the low `bits`
// of `keys`. `rows` without data stands for 0, 1, 2 and so on. Returns the keys in that order, in
// scratch space. Key is uint32_t or uint64_t; every 8 bits cost a pass.
template <class Key>
const Key* radix_sort(Stream& stream, const Key* keys, int bits, const Index& rows,
                      const Index& sorted_rows);

}  // namespace jagged::cuda
