#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "kernels/shared/radix_sort_cuda.cuh"

namespace jagged::cuda {
namespace {

template <class Number>
SortedIds sort_as(Stream& stream, const RowSegments& ids, const Index& order) {
  constexpr bool kWide = sizeof(Number) == 8;
  const int64_t rows = ids.grouping.rows, segments = ids.grouping.segments;
  const auto keys = stream.scratch<Number>(rows), sorted_keys = stream.scratch<Number>(rows);
  const auto numbers = stream.scratch<Number>(rows);
  const bool is_direct = order.wide == kWide && order.data.step == numbers.step;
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
    const int bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(last_key) | 1));
    const auto all = [](Pointer<Number> own) { return reinterpret_cast<Number*>(own.first); };
    check_cuda(cub::DeviceRadixSort::SortPairs(spare, bytes, all(keys), all(sorted_keys),
                                               all(numbers), all(sorted),
                                               static_cast<Number>(count), 0, bits, stream.queue()),
               "sort");
  }
  if (!is_direct) for_each(stream, rows, [=] __device__(int64_t i) { order.set(i, sorted[i]); });
  return {{sorted_keys, rows, kWide}, segments + 1};
}

}  // namespace

SortedIds radix_sort(Stream& stream, const RowSegments& ids, const Index& order) {
  const int64_t most = greater(ids.grouping.rows, ids.grouping.segments + 1);
  expect(most <= INT64_MAX / stream.elements(), "fewer segments in a batch");
  const bool wide = most * stream.elements() > INT32_MAX;
  return (wide ? sort_as<uint64_t> : sort_as<uint32_t>)(stream, ids, order);
}

}  // namespace jagged::cuda
