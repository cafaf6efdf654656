// bfloat16 on the processor's own instruction, which multiplies two neighbouring terms and adds
// both to a float32 sum. A pair travels as a float, so the layouts are those of float32 at half the
// depth. The instruction takes subnormal numbers as 0.
#pragma once

#include "kernels/matmul/packing_cpu.h"

namespace jagged::cpu {

#if JO_VECTOR_BYTES == 64
inline constexpr bool kMayHavePairs = true;
inline bool has_pairs() { return __builtin_cpu_supports("avx512bf16"); }

struct PairedTerms {
  static constexpr int kEach = 2;

  static JO_SHARED Vec<float> spread(float pair) { return _mm512_set1_ps(pair); }
  // As assembly, so that the rest of the library needs no such processor.
  static JO_SHARED Vec<float> add(Vec<float> sum, Vec<float> left, Vec<float> right) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
    return sum;
  }

  // Pairs a vector of one row with that of the next, or with zeros if there is no `second`.
  static JO_SHARED Vec<float> across(const BFloat16* from, int64_t step, bool second,
                                     const BFloat16* end) {
    using Bits = Vec<uint32_t>;
    const Bits low = Bits(load_before(from, end)) >> 16;
    return Vec<float>(second ? low | Bits(load_before(from + step, end)) : low);
  }
};
#else
inline constexpr bool kMayHavePairs = false;
inline bool has_pairs() { return false; }
using PairedTerms = SingleTerms;
#endif

// Whether lines that run along the depth can be read as pairs where they lie.
inline bool is_paired(const void* data, int64_t step, int64_t depth) {
  return reinterpret_cast<uintptr_t>(data) % 4 == 0 && step % 2 == 0 && depth % 2 == 0;
}

}  // namespace jagged::cpu
