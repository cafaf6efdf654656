#include "kernels/shared/ordering_cuda.cuh"
#include "kernels/shared/radix_sort_cuda.cuh"
#include "kernels/sorting/ordinal.h"
#include "kernels/sorting/segments_cuda.cuh"

namespace jagged::cuda {
namespace {

template <class T>
void sort_by_value(Stream& stream, const Matrix data, bool descending, const Index& rows) {
  using Key = std::make_unsigned_t<Ordinal<T>>;
  constexpr int kBits = 8 * sizeof(T);
  // Flipping the sign orders signed keys as unsigned ones. Bits above it are not looked at.
  const Key sign = Key{1} << (kBits - 1), flip = descending ? ~sign : sign;
  Key* keys = stream.scratch<Key>(rows.size);
  for_each(stream, rows.size, [=] __device__(int64_t row) {
    keys[row] = static_cast<Key>(ordinal_of(data.as<T>()[row * data.stride])) ^ flip;
  });
  radix_sort<Key>(stream, keys, kBits, {}, rows);
}

}  // namespace

SortedRows sort_segments(Stream& stream, const Matrix& data, const Grouping& grouping,
                         bool descending) {
  const int64_t rows = grouping.rows, segments = grouping.segments;
  const Index labels = stream.scratch_index(rows, segments);
  for_each_row(stream, RowSegments::checked(stream, grouping),
               [=] __device__(int64_t row, int64_t segment) { labels.set(row, segment); });
  const SortedRows sorted{stream.scratch_index(segments + 1, rows),
                          stream.scratch_index(rows, rows), stream.scratch_index(rows, segments),
                          stream.scratch_index(rows, rows)};
  dispatch_number(data.dtype,
                  [&]<class T>(T) { sort_by_value<T>(stream, data, descending, sorted.by_value); });
  for_each(stream, rows, [=] __device__(int64_t i) {
    sorted.segments_by_value.set(i, labels[sorted.by_value[i]]);
  });
  const Grouping ids{sorted.segments_by_value, Grouping::kIds, rows, segments, grouping.name};
  sort_by_id(stream, ids, sorted.order, sorted.offsets);
  return sorted;
}

}  // namespace jagged::cuda
