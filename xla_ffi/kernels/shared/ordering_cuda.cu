#include <bit>

#include "kernels/shared/ordering_cuda.cuh"
#include "kernels/shared/radix_sort_cuda.cuh"

namespace jagged::cuda {
namespace {

// All slack shares the bucket after the last segment.
template <class Bucket>
void sort_buckets(Stream& stream, const RowSegments& ids, const Index& order,
                  const Index& offsets) {
  const int64_t rows = ids.grouping.rows, segments = ids.grouping.segments;
  Bucket* buckets = stream.scratch<Bucket>(rows);
  for_each(stream, rows, [=] __device__(int64_t row) {
    const int64_t segment = ids.of_id(row);
    buckets[row] = static_cast<Bucket>(segment < 0 ? segments : segment);
  });
  const int bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(segments)));
  const Bucket* sorted = radix_sort<Bucket>(stream, buckets, bits, {}, order);
  for_each(stream, segments + 1, [=] __device__(int64_t segment) {
    int64_t low = 0, high = rows;
    while (low < high) {
      const int64_t middle = (low + high) >> 1;
      if (sorted[middle] < static_cast<Bucket>(segment)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    offsets.set(segment, low);
  });
}

void sort_checked(Stream& stream, const RowSegments& ids, const Index& order,
                  const Index& offsets) {
  const bool wide = ids.grouping.segments > UINT32_MAX;
  (wide ? sort_buckets<uint64_t> : sort_buckets<uint32_t>)(stream, ids, order, offsets);
}

}  // namespace

void sort_by_id(Stream& stream, const Grouping& ids, const Index& order, const Index& offsets) {
  sort_checked(stream, RowSegments::checked(stream, ids), order, offsets);
}

Ordering group(Stream& stream, const RowSegments& segments) {
  const Grouping& grouping = segments.grouping;
  if (grouping.is_offsets()) return {grouping.array, {}, grouping.rows};
  const Ordering ordering{stream.scratch_index(grouping.segments + 1, grouping.rows),
                          stream.scratch_index(grouping.rows, grouping.rows), grouping.rows};
  sort_checked(stream, segments, ordering.order, ordering.offsets);
  return ordering;
}

Ordering mirror(Stream& stream, const Ordering& ordering) {
  const Index offsets = stream.scratch_index(ordering.offsets.size, ordering.positions);
  for_each(stream, offsets.size, [=] __device__(int64_t i) {
    offsets.set(i, ordering.positions - ordering.offsets[ordering.segments() - i]);
  });
  return {offsets, ordering.order, ordering.positions, !ordering.mirrored};
}

}  // namespace jagged::cuda
