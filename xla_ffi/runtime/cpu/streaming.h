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

// The target is whole cache lines.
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

// The target is aligned to the vector, and is part of a line that is written whole.
template <class T>
JO_SHARED void stream(T* to, Vec<T> value) {
  const auto raw = narrowed<T>(value);
#if JO_VECTOR_BYTES == 64
  if constexpr (sizeof raw == 64) {
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(raw));
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof raw == 32) {
    return _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(raw));
  } else if constexpr (sizeof raw == 16) {
    return _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(raw));
  }
#endif
  memcpy(to, &raw, sizeof raw);
}

// Orders those stores before what follows. `parallel_tasks` ends with it on every thread.
JO_SHARED void finish_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

}  // namespace jagged::cpu
