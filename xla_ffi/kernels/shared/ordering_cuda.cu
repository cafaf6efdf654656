#include "kernels/shared/ordering_cuda.cuh"
#include "kernels/shared/radix_sort_cuda.cuh"

namespace jagged::cuda {

void sort_by_id(Stream& stream, const RowSegments& ids, const Index& order, const Index& offsets) {
  const Index sorted = radix_sort(stream, ids, order);
  for_each(stream, offsets.size, [=] __device__(int64_t segment) {
    offsets.set(segment, last_start_between(sorted, -1, sorted.size - 1, segment - 1) + 1);
  });
}

Ordering group(Stream& stream, const RowSegments& segments) {
  const Grouping& grouping = segments.grouping;
  if (grouping.is_offsets()) return {grouping.array, {}, grouping.rows};
  const Ordering ordering{stream.scratch_index(grouping.segments + 1, grouping.rows),
                          stream.scratch_index(grouping.rows, grouping.rows), grouping.rows};
  sort_by_id(stream, segments, ordering.order, ordering.offsets);
  return ordering;
}

Ordering group(Stream& stream, const Grouping& grouping) {
  if (!grouping.is_offsets()) return group(stream, RowSegments::checked(stream, grouping));
  expect(grouping.array.size > 0, "at least one offset");
  return {grouping.array, {}, grouping.rows, false, stream.faults(grouping.name)};
}

}  // namespace jagged::cuda
