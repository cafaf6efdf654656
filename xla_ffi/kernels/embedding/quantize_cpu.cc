#include "kernels/embedding/quantize.h"

#include <tuple>

#include "kernels/shared/reducers.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

constexpr int kCount = kLanes<float>;

// Merges the lanes of each of `kCount` rows, so that the first ends with a lane for each row.
template <int kDistance = kCount / 2, class Extreme>
JO_SHARED void merge_lanes(Extreme (&rows)[kCount]) {
  if constexpr (kDistance > 0) {
    const auto is_upper = (lane_numbers<int32_t>() & kDistance) != 0;
#pragma GCC unroll 8
    for (int i = 0; i < kDistance; ++i) {
      const Vec<float> lower = rows[i].value, upper = rows[i + kDistance].value;
      rows[i].value = is_upper ? swap_lanes<kDistance>(upper) : lower;
      rows[i].push(is_upper ? upper : swap_lanes<kDistance>(lower));
    }
    merge_lanes<kDistance / 2>(rows);
  }
}

JO_SHARED std::pair<Min<Vec<float>>, Max<Vec<float>>> range_of(const float* values, int64_t width) {
  if (width == 0) return {{Vec<float>{}}, {Vec<float>{}}};
  Min<Vec<float>> least;
  Max<Vec<float>> most;
  int64_t at = 0;
  for (; at + kCount <= width; at += kCount)
    least.push(load(values + at)), most.push(load(values + at));
  if (const int count = static_cast<int>(width - at)) {
    const Vec<float> read = load_part(values + at, count);
    const Vec<float> own = lane_numbers<int32_t>() < count ? read : splat<float>(values[0]);
    least.push(own), most.push(own);
  }
  return {least, most};
}

template <class Wide, int kBytes>
JO_SHARED void write_low_bytes(char* to, Wide wide, int64_t count) {
  const auto bytes = __builtin_convertvector(wide, typename VectorOf<uint8_t, kBytes>::type);
  count >= kBytes ? void(memcpy(to, &bytes, kBytes)) : copy_bytes(to, &bytes, count & (kBytes - 1));
}

JO_SHARED void quantize(const float* values, const Coding& coding, const Table& to, char* row) {
  for (int64_t at = 0; at < to.width; at += kCount) {
    const int64_t count = to.width - at;
    const auto codes =
        __builtin_convertvector(coding.code(load_part(values + at, count)), Vec<int32_t>);
    if (to.format == Format::kBytes) {
      write_low_bytes<Vec<int32_t>, kCount>(row + at, codes, count);
    } else {
      const auto pairs = bit_cast<Vec<uint64_t>>(codes);
      write_low_bytes<Vec<uint64_t>, kCount / 2>(row + at / 2, pairs | pairs >> 28, count / 2);
    }
  }
  coding.write(to.format, row + (to.format == Format::kBytes ? to.width : to.width / 2));
}

}  // namespace

JO_CPU_KERNEL(quantize_rows_v1) {
  const QuantizeRows args(call);
  parallel_for(
      pool, args.from.rows, grain_for(args.from.width * 4 + 16), [&](int64_t begin, int64_t end) {
        const Table from = args.from, to = args.to;
        const bool is_plain = from.format == Format::kFloat32;
        // A coding is a long chain of steps, so those of several rows are found together.
        constexpr int64_t kRows = kCount;
        const Scratch<float> widened(is_plain ? 0 : lesser(kRows, end - begin) * from.width);
        for (; begin < end; begin += kRows) {
          const int64_t count = lesser(kRows, end - begin);
          const float* rows[kRows];
          Min<Vec<float>> least[kRows];
          Max<Vec<float>> most[kRows];
          for (int64_t i = 0; i < count; ++i) {
            const char* const row = from.row(begin + i);
            prefetch_element(row, kRows * from.stride, lesser<int64_t>(4 * from.width, 512));
            rows[i] = is_plain ? reinterpret_cast<const float*>(row) : &widened[i * from.width];
            for (int64_t at = 0; !is_plain && at < from.width; ++at) {
              widened[i * from.width + at] = from.value<float>(row, at);
            }
            std::tie(least[i], most[i]) = range_of(rows[i], to.width);
          }
          merge_lanes(least), merge_lanes(most);
          Coding codings[kRows];
          for (int64_t i = 0; i < count; ++i) {
            codings[i] = {to.format, least->value[i], most->value[i]};
          }
          for (int64_t i = 0; i < count; ++i) quantize(rows[i], codings[i], to, to.row(begin + i));
        }
      });
}

}  // namespace jagged::cpu
