#include <bit>

#include "kernels/shared/radix_sort_cuda.cuh"
#include "kernels/shared/row_segments_cuda.cuh"
#include "kernels/shared/scan_cuda.cuh"
#include "kernels/sorting/signatures.h"

namespace jagged::cuda {
namespace {

// All slack sorts last, as the segment after the last.
template <class Key>
void number_used(Stream& stream, const UsedSegments& args) {
  const RowSegments checked = RowSegments::checked(stream, args.grouping);
  const int64_t rows = args.grouping.rows, segments = args.grouping.segments;
  const Index ids = args.ids, used = args.used, order = stream.scratch_index(rows, rows);
  Key* keys = stream.scratch<Key>(rows);
  for_each(stream, rows, [=] __device__(int64_t row) {
    const int64_t segment = checked.of_id(row);
    keys[row] = static_cast<Key>(segment < 0 ? segments : segment);
    used.set(row, -1);
  });
  const int bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(segments)));
  const Key* sorted = radix_sort<Key>(stream, keys, bits, {}, order);
  exclusive_scan(
      stream, rows,
      [=] __device__(int64_t i) -> int64_t { return i + 1 < rows && sorted[i + 1] != sorted[i]; },
      [=] __device__(int64_t i, int64_t number) {
        if (i == rows) return;
        const auto segment = static_cast<int64_t>(sorted[i]);
        ids.set(order[i], segment < segments ? number : -1);
        if (segment < segments && (i == 0 || sorted[i - 1] != sorted[i])) used.set(number, segment);
      });
}

}  // namespace

JO_CUDA_KERNEL(used_segments_v1) {
  const UsedSegments args(call);
  (args.grouping.segments > UINT32_MAX ? number_used<uint64_t> : number_used<uint32_t>)(stream,
                                                                                        args);
}

}  // namespace jagged::cuda
