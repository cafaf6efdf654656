// Stores that bypass the cache. An ordinary store first reads its cache line from memory, which is
// a third of a large copy's traffic.
#pragma once

#include "runtime/cpu/simd.h"

namespace jagged::cpu {

// Results smaller than this are better left in cache for the next op.
inline constexpr int64_t kLeastStreamedBytes = 16 << 20;

JO_SHARED bool is_whole_lines(const void* address, int64_t bytes) {
  return ((reinterpret_cast<uintptr_t>(address) | bytes) & (kCacheLine - 1)) == 0;
}

// The target is whole cache lines. Call `finish_streaming` before another thread may read it.
JO_SHARED void stream_lines(char* to, const char* from, int64_t bytes) {
#ifdef __AVX2__
  for (int64_t at = 0; at < bytes; at += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
  }
#else
  copy_bytes(to, from, bytes);
#endif
}

JO_SHARED void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

}  // namespace jagged::cpu
