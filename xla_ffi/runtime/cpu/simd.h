// Vectors as wide as the instruction set being compiled. They are the compiler's own vector types,
// so arithmetic, comparisons and `?:` read as they do for scalars, on x86 and Arm alike.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "runtime/cpu/memory.h"
#include "runtime/half.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace jagged::cpu {

inline constexpr int kVectorBytes = JO_VECTOR_BYTES;

template <class T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};

// Elements of storage type T in one vector, once widened.
template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(Accum<T>);

template <class T>
using Vec = typename VectorOf<Accum<T>, kLanes<T>>::type;

namespace halves {

using Bits = VectorOf<uint16_t, kLanes<float>>::type;
using WideBits = Vec<uint32_t>;

// Intrinsics stand in where compilers convert lane by lane, or half a vector at a time.
#if defined(__AVX512F__) && JO_VECTOR_BYTES == 64
JO_SHARED WideBits extend(Bits bits) {
  return WideBits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(bits)));
}
JO_SHARED Bits truncate(WideBits bits) {
  return Bits(_mm512_maskz_cvtepi32_epi16(0xffff, __m512i(bits)));
}
JO_SHARED Vec<float> from_float16(Bits bits) {
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(bits));
}
JO_SHARED Bits to_float16(Vec<float> value) {
  return Bits(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__AVX2__) && JO_VECTOR_BYTES == 32
JO_SHARED WideBits extend(Bits bits) { return WideBits(_mm256_cvtepu16_epi32(__m128i(bits))); }
JO_SHARED Bits truncate(WideBits bits) {
  const auto whole = __m256i(bits);
  return Bits(_mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
}
JO_SHARED Vec<float> from_float16(Bits bits) { return _mm256_cvtph_ps(__m128i(bits)); }
JO_SHARED Bits to_float16(Vec<float> value) {
  return Bits(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}
#else
JO_SHARED WideBits extend(Bits bits) { return __builtin_convertvector(bits, WideBits); }
JO_SHARED Bits truncate(WideBits bits) { return __builtin_convertvector(bits, Bits); }
JO_SHARED Vec<float> from_float16(Bits bits) {
  return float16_bits_to_float<Vec<float>>(extend(bits));
}
JO_SHARED Bits to_float16(Vec<float> value) {
  return truncate(float_to_float16_bits<WideBits>(value));
}
#endif

}  // namespace halves

template <class T>
JO_SHARED Vec<T> splat(Accum<T> value) {
  return value - Vec<T>{};  // Unlike adding 0, this keeps the sign of -0.
}

template <class T>
JO_SHARED Vec<T> load(const T* from) {
  std::conditional_t<kIsHalf<T>, halves::Bits, Vec<T>> raw;
  memcpy(&raw, from, sizeof raw);
  if constexpr (std::is_same_v<T, Float16>) {
    return halves::from_float16(raw);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return Vec<float>(halves::extend(raw) << 16);
  } else {
    return raw;
  }
}

template <class T>
JO_SHARED void store(T* to, Vec<T> value) {
  if constexpr (std::is_same_v<T, Float16>) {
    const halves::Bits raw = halves::to_float16(value);
    memcpy(to, &raw, sizeof raw);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const halves::Bits raw = halves::truncate(float_to_bfloat16_bits<halves::WideBits>(value));
    memcpy(to, &raw, sizeof raw);
  } else {
    memcpy(to, &value, sizeof value);
  }
}

// The first `count` lanes, with zeros after them.
template <class T>
__attribute__((noinline)) Vec<T> load_first(const T* from, int64_t count) {
  T lanes[kLanes<T>] = {};
  for (int64_t lane = 0; lane < count && lane < kLanes<T>; ++lane) lanes[lane] = from[lane];
  return load(lanes);
}

// A whole vector, read without passing `end`, the end of the array.
template <class T>
JO_SHARED Vec<T> load_before(const T* from, const T* end) {
  return __builtin_expect(end - from >= kLanes<T>, 1) ? load(from) : load_first(from, end - from);
}

// Stores `count` lanes, or all of them if it is larger.
template <class T>
JO_SHARED void store_first(T* to, Vec<T> value, int64_t count) {
  if (count >= kLanes<T>) return store(to, value);
  T lanes[kLanes<T>];
  store(lanes, value);
  copy_bytes(to, lanes, (count & (kLanes<T> - 1)) * sizeof(T));
}

// 0, 1, 2, ... as numbers of T's own type.
template <class T>
JO_SHARED Vec<T> lane_numbers() {
  return []<size_t... kLane>(std::index_sequence<kLane...>) {
    return Vec<T>{static_cast<Accum<T>>(kLane)...};
  }(std::make_index_sequence<kLanes<T>>());
}

// Lane `i` of the result is lane `i ^ kDistance` of `value`.
template <int kDistance, class V>
JO_SHARED V swap_lanes(V value) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) {
    return V{value[kLane ^ kDistance]...};
  }(std::make_index_sequence<sizeof(V) / sizeof(value[0])>());
}

}  // namespace jagged::cpu
