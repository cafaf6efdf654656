// A device-wide exclusive sum of integers, in two launches and with no waiting between blocks.
#pragma once

#include "runtime/cuda/kernel.cuh"

namespace jagged::cuda {
namespace {

constexpr int kScanItems = 4, kScanTile = kScanItems * kBlockThreads;

template <class Read>
__global__ void __launch_bounds__(kBlockThreads)
    sum_chunks(int64_t chunk, Read read, int64_t* sums) {
  int64_t sum = 0;
  for (int64_t i = threadIdx.x; i < chunk; i += kBlockThreads) {
    sum = wrapping_add<int64_t>(sum, read(blockIdx.x * chunk + i));
  }
  sum = block_sum(sum).total;
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

template <class Read, class Write>
__global__ void __launch_bounds__(kBlockThreads)
    scan_chunks(int64_t count, int64_t chunk, Read read, Write write, const int64_t* sums) {
  int64_t carried = 0;
  for (unsigned i = threadIdx.x; i < blockIdx.x; i += kBlockThreads) {
    carried = wrapping_add(carried, sums[i]);
  }
  if (blockIdx.x > 0) carried = block_sum(carried).total;
  const int64_t begin = blockIdx.x * chunk, end = lesser(begin + chunk, count + 1);
  for (int64_t tile = begin; tile < end; tile += kScanTile) {
    const int64_t first = tile + threadIdx.x * kScanItems;
    int64_t before[kScanItems], own = 0;
    JO_UNROLL
    for (int i = 0; i < kScanItems; ++i) {
      before[i] = own;
      if (first + i < count) own = wrapping_add<int64_t>(own, read(first + i));
    }
    const BlockSum<int64_t> sum = block_sum(own);
    JO_UNROLL
    for (int i = 0; i < kScanItems; ++i) {
      if (first + i > count) break;
      write(first + i, wrapping_add(carried, wrapping_add(sum.before, before[i])));
    }
    carried = wrapping_add(carried, sum.total);
  }
}

// Calls `write(i, sum of read(j) for j < i)` for each i from 0 to `count`, that included. Sums are
// int64 and wrap. `read(i)` may be called twice, but not after `write(i, ...)`.
template <class Read, class Write>
void exclusive_scan(Stream& stream, int64_t count, const Read& read, const Write& write) {
  constexpr int64_t kMostChunks = 2048;
  const int64_t chunk = ceil_div(count + 1, kMostChunks * kScanTile) * kScanTile;
  const int64_t chunks = ceil_div(count + 1, chunk);
  int64_t* sums = chunks > 1 ? stream.scratch<int64_t>(chunks - 1) : nullptr;
  stream.launch(sum_chunks<Read>, {chunks - 1}, chunk, read, sums);
  stream.launch(scan_chunks<Read, Write>, {chunks}, count, chunk, read, write, sums);
}

}  // namespace
}  // namespace jagged::cuda
