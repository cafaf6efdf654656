#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/shared/radix_sort_cuda.cuh"

namespace jagged::cuda {
namespace {

template <class Number>
Index sort_as(Stream& stream, const RowSegments& ids, const Index& order) {
  constexpr bool kWide = sizeof(Number) == 8;
  const int64_t rows = ids.grouping.rows, segments = ids.grouping.segments;
  Number *keys = stream.scratch<Number>(rows), *sorted_keys = stream.scratch<Number>(rows);
  Number* numbers = stream.scratch<Number>(rows);
  Number* sorted =
      order.wide == kWide ? static_cast<Number*>(order.data) : stream.scratch<Number>(rows);
  for_each(stream, rows, [=] __device__(int64_t row) {
    const int64_t segment = ids.of_id(row);
    keys[row] = static_cast<Number>(segment < 0 ? segments : segment);
    numbers[row] = static_cast<Number>(row);
  });
  // CUB can say what it needs only with a device at hand. This is a third copy of both arrays, and
  // several times its counters. It fails if that is too little.
  size_t bytes = rows * (2 * sizeof(Number) + 1) + (64 << 10);
  char* spare = stream.scratch<char>(bytes);
  if (!stream.is_dry() && rows > 0) {
    const int bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(segments) | 1));
    check_cuda(cub::DeviceRadixSort::SortPairs(spare, bytes, keys, sorted_keys, numbers, sorted,
                                               static_cast<Number>(rows), 0, bits, stream.queue()),
               "sort");
  }
  if (order.wide != kWide) {
    for_each(stream, rows, [=] __device__(int64_t i) { order.set(i, sorted[i]); });
  }
  return {sorted_keys, rows, kWide};
}

}  // namespace

Index radix_sort(Stream& stream, const RowSegments& ids, const Index& order) {
  const bool wide = greater(ids.grouping.rows, ids.grouping.segments) > INT32_MAX;
  return (wide ? sort_as<uint64_t> : sort_as<uint32_t>)(stream, ids, order);
}

}  // namespace jagged::cuda
