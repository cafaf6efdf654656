#include <bit>

#include "kernels/radix_sort_cuda.cuh"
#include "kernels/segment/grouping_cuda.cuh"

namespace jagged::cuda {
namespace {

// All slack shares the bucket after the last segment.
template <class Bucket>
void sort_buckets(Stream& stream, const RowSegments& ids, const Index& order,
                  const Index& offsets) {
  const int64_t rows = ids.keys.rows, segments = ids.keys.segments;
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
  const bool wide = ids.keys.segments > UINT32_MAX;
  (wide ? sort_buckets<uint64_t> : sort_buckets<uint32_t>)(stream, ids, order, offsets);
}

}  // namespace

void sort_by_id(Stream& stream, const Keys& ids, const Index& order, const Index& offsets) {
  sort_checked(stream, RowSegments::checked(stream, ids), order, offsets);
}

Grouping group(Stream& stream, const RowSegments& segments) {
  const Keys& keys = segments.keys;
  if (keys.is_offsets()) return {keys.array, {}, keys.rows};
  const Grouping grouping{stream.scratch_index(keys.segments + 1, keys.rows),
                          stream.scratch_index(keys.rows, keys.rows), keys.rows};
  sort_checked(stream, segments, grouping.order, grouping.offsets);
  return grouping;
}

Grouping mirror(Stream& stream, const Grouping& grouping) {
  const Index offsets = stream.scratch_index(grouping.offsets.size, grouping.positions);
  for_each(stream, offsets.size, [=] __device__(int64_t i) {
    offsets.set(i, grouping.positions - grouping.offsets[grouping.segments() - i]);
  });
  return {offsets, grouping.order, grouping.positions, !grouping.mirrored};
}

}  // namespace jagged::cuda
