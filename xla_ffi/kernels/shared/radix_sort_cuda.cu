#include <bit>
#include <cub/block/block_radix_sort.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/shared/radix_sort_cuda.cuh"

namespace jagged::cuda {
namespace {

constexpr int kTileThreads = 512, kEach = 10, kTile = kTileThreads * kEach;

int bits_of(int64_t last_key) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(last_key) | 1));
}

__global__ void __launch_bounds__(kTileThreads, 1)
    sort_tile(const JO_CONSTANT RowSegments ids, int bits, Pointer<uint32_t> sorted, Index order) {
  using Sort = cub::BlockRadixSort<uint32_t, kTileThreads, kEach, uint32_t, 5>;
  __shared__ Sort::TempStorage shared;
  const auto rows = static_cast<uint32_t>(ids.grouping.rows);
  uint32_t keys[kEach], numbers[kEach];
  JO_UNROLL
  for (int i = 0; i < kEach; ++i) {
    numbers[i] = threadIdx.x * kEach + i;
    const int64_t segment = numbers[i] < rows ? ids.of_id(numbers[i]) : -1;
    keys[i] = static_cast<uint32_t>(segment < 0 ? ids.grouping.segments : segment);
  }
  Sort(shared).SortBlockedToStriped(keys, numbers, 0, bits);
  JO_UNROLL
  for (int i = 0; i < kEach; ++i) {
    const uint32_t place = i * kTileThreads + threadIdx.x;
    if (place < rows) sorted[place] = keys[i], order.set(place, numbers[i]);
  }
}

// One launch, with a block for each element.
SortedIds sort_in_a_block(Stream& stream, const RowSegments& ids, const Index& order) {
  const auto sorted = stream.scratch<uint32_t>(ids.grouping.rows);
  stream.launch(sort_tile, {ids.grouping.rows > 0, kTileThreads}, ids,
                bits_of(ids.grouping.segments), sorted, order);
  return {{sorted, ids.grouping.rows, false}, 0};
}

template <class Number>
SortedIds sort_as(Stream& stream, const RowSegments& ids, const Index& order) {
  constexpr bool kWide = sizeof(Number) == 8;
  const int64_t rows = ids.grouping.rows, segments = ids.grouping.segments;
  const auto keys = stream.scratch<Number>(rows), sorted_keys = stream.scratch<Number>(rows);
  const auto numbers = stream.scratch<Number>(rows);
  const bool is_direct = order.wide == kWide && order.data.steps == numbers.steps;
  const auto sorted = is_direct ? pointer_cast<Number>(order.data) : stream.scratch<Number>(rows);
  for_each(stream, rows, [=] __device__(int64_t row) {
    const int64_t segment = ids.of_id(row);
    keys[row] =
        static_cast<Number>(own_element() * (segments + 1) + (segment < 0 ? segments : segment));
    numbers[row] = static_cast<Number>(row);
  });
  const int64_t count = stream.elements() * rows, last_key = stream.elements() * (segments + 1) - 1;
  // CUB can say what it needs only with a device at hand. This is a third copy of both arrays, and
  // several times its counters. It fails if that is too little.
  size_t bytes = count * (2 * sizeof(Number) + 1) + (64 << 10);
  char* spare = stream.common_scratch(bytes);
  if (!stream.is_dry() && rows > 0) {
    const auto all = [](Pointer<Number> own) { return reinterpret_cast<Number*>(own.first); };
    check_cuda(cub::DeviceRadixSort::SortPairs(
                   spare, bytes, all(keys), all(sorted_keys), all(numbers), all(sorted),
                   static_cast<Number>(count), 0, bits_of(last_key), stream.queue()),
               "sort");
  }
  if (!is_direct) for_each(stream, rows, [=] __device__(int64_t i) { order.set(i, sorted[i]); });
  return {{sorted_keys, rows, kWide}, segments + 1};
}

}  // namespace

SortedIds radix_sort(Stream& stream, const RowSegments& ids, const Index& order) {
  const int64_t rows = ids.grouping.rows, most = greater(rows, ids.grouping.segments + 1);
  if (rows <= kTile && most <= INT32_MAX && !is_worth_rearranging(stream.elements(), 16 * rows)) {
    return sort_in_a_block(stream, ids, order);
  }
  expect(most <= INT64_MAX / stream.elements(), "fewer segments in a batch");
  const bool wide = most * stream.elements() > INT32_MAX;
  return (wide ? sort_as<uint64_t> : sort_as<uint32_t>)(stream, ids, order);
}

}  // namespace jagged::cuda
