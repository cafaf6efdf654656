#include "kernels/embedding/quantize.h"
#include "kernels/shared/reducers.h"
#include "runtime/cuda/kernel.cuh"

namespace jagged::cuda {
namespace {

template <class Extreme>
struct Merge {
  JO_DEVICE float operator()(float a, float b) const {
    Extreme both{a};
    both.push(b);
    return both.value;
  }
};

// A warp takes each row.
__global__ void __launch_bounds__(kBlockThreads, 2)
    quantize(const JO_CONSTANT Table from, const JO_CONSTANT Table to) {
  const int64_t number = global_thread() / kWarpSize;
  if (number >= from.rows) return;
  const auto value = [&](int64_t column) { return from.value<float>(from.row(number), column); };
  Min<float> least;
  Max<float> most;
  for (int64_t i = lane_index(); i < from.width; i += kWarpSize) {
    least.push(value(i)), most.push(value(i));
  }
  const float low = warp_reduce(least.value, Merge<Min<float>>{});
  const float high = warp_reduce(most.value, Merge<Max<float>>{});
  const Coding coding(to.format, from.width > 0 ? low : 0, from.width > 0 ? high : 0);
  const bool is_wide = to.format == Format::kBytes;
  const int64_t bytes = is_wide ? to.width : to.width / 2;
  char* const row = to.row(number);
  for (int64_t i = lane_index(); i < bytes; i += kWarpSize) {
    const float code = is_wide ? coding.code(value(i))
                               : coding.code(value(2 * i)) + 16 * coding.code(value(2 * i + 1));
    row[i] = static_cast<char>(static_cast<int>(code));
  }
  if (lane_index() == 0) coding.write(to.format, row + bytes);
}

}  // namespace

JO_CUDA_KERNEL(quantize_rows_v1) {
  const QuantizeRows args(call);
  stream.launch(quantize, {ceil_div(args.from.rows * kWarpSize, kBlockThreads)}, args.from,
                args.to);
}

}  // namespace jagged::cuda
