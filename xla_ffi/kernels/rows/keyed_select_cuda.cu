#include "kernels/checks_cuda.cuh"
#include "kernels/rows/signatures.h"
#include "kernels/scan_cuda.cuh"

namespace jagged::cuda {
namespace {

struct Range {
  int64_t start, length;
};

// A bad index or length selects nothing.
JO_DEVICE Range selected(const KeyedSelectPlan& args, int64_t result) {
  const int64_t key = result / args.indices.size;
  const int64_t index = args.indices[result - key * args.indices.size];
  if (!is_within(index, args.batch_size)) return {0, 0};
  const int64_t segment = key * args.batch_size + index;
  return {args.offsets[segment], args.check_length(segment) ? 0 : args.lengths[segment]};
}

}  // namespace

JO_CUDA_KERNEL(keyed_select_plan_v1) {
  KeyedSelectPlan args(call);
  args.offsets = valid_offsets(stream, args.offsets, args.rows, args.kOffsets);
  const Faults of_lengths = stream.faults(args.kLengths), of_indices = stream.faults(args.kIndices),
               of_capacity = stream.faults(args.kCapacity);
  const int64_t picks = args.keys() > 0 ? args.indices.size : 0;
  for_each(stream, greater(args.lengths.size, picks), [=] __device__(int64_t i) {
    if (i < args.lengths.size) of_lengths.record(args.check_length(i));
    if (i < picks) of_indices.record(check_index(i, args.indices[i], args.batch_size));
  });
  const int64_t results = args.out_lengths.size;
  const auto clamped = [=] __device__(int64_t total) {
    const Fault fault = args.check_total(total);
    return fault ? fault.value : total;
  };
  exclusive_scan(
      stream, results, [=] __device__(int64_t i) { return selected(args, i).length; },
      [=] __device__(int64_t i, int64_t before) {
        args.out_offsets.set(i, clamped(before));
        if (i == results) {
          of_capacity.record(args.check_total(before));
          return;
        }
        const Range range = selected(args, i);
        args.out_starts.set(i, range.start);
        args.out_lengths.set(i, clamped(before + range.length) - clamped(before));
      });
}

}  // namespace jagged::cuda
