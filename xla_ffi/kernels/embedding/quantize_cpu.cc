#include "kernels/embedding/quantize.h"
#include "kernels/shared/reducers.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

template <class Extreme>
float extreme_of(const float* values, int64_t count) {
  constexpr int kCount = kLanes<float>;
  typename Extreme::template Of<Vec<float>> lanes;
  typename Extreme::template Of<float> found;
  int64_t at = 0;
  for (; at + kCount <= count; at += kCount) lanes.push(load(values + at));
  for (int lane = 0; lane < kCount; ++lane) found.push(lanes.value[lane]);
  for (; at < count; ++at) found.push(values[at]);
  return count > 0 ? found.value : 0;
}

void quantize(const float* values, const Table& to, char* row) {
  const int64_t width = to.width;
  const Coding coding(to.format, extreme_of<Reducer<Min>>(values, width),
                      extreme_of<Reducer<Max>>(values, width));
  auto* __restrict codes = reinterpret_cast<uint8_t*>(row);
  if (to.format == Format::kBytes) {
    for (int64_t i = 0; i < width; ++i) codes[i] = coding.code(values[i]);
    return coding.write(to.format, row + width);
  }
  for (int64_t i = 0; i < width / 2; ++i) {
    codes[i] = coding.code(values[2 * i]) | coding.code(values[2 * i + 1]) << 4;
  }
  coding.write(to.format, row + width / 2);
}

}  // namespace

JO_CPU_KERNEL(quantize_rows_v1) {
  const QuantizeRows args(call);
  const Table from = args.from;
  parallel_for(pool, from.rows, grain_for(from.width * 4 + 16), [&](int64_t begin, int64_t end) {
    const Scratch<float> widened(from.width);
    for (int64_t row = begin; row < end; ++row) {
      const float* values = widened.data();
      if (from.format == Format::kFloat32) {
        values = reinterpret_cast<const float*>(from.row(row));
      } else {
        for (int64_t i = 0; i < from.width; ++i) widened[i] = from.value<float>(from.row(row), i);
      }
      quantize(values, args.to, args.to.row(row));
    }
  });
}

}  // namespace jagged::cpu
