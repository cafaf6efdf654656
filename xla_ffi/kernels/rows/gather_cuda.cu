#include "kernels/row_segments_cuda.cuh"
#include "kernels/rows/move_cuda.cuh"
#include "kernels/rows/signatures.h"

namespace jagged::cuda {
namespace {

struct TableRows {
  RowSegments segments;
  RowAddresses table;

  JO_DEVICE auto for_rows(int64_t begin, int64_t end) const {
    return [*this, segment_of = segments.for_rows(begin, end)](int64_t row) {
      const int64_t segment = segment_of(row);
      return segment < 0 ? nullptr : table[segment];
    };
  }
};

}  // namespace

JO_CUDA_KERNEL(gather_rows_v1) {
  const GatherRows args(call);
  const TableRows source{RowSegments::checked(stream, args.grouping), RowAddresses(args.table)};
  move_rows(stream, source, args.out);
}

}  // namespace jagged::cuda
