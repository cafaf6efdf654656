// CUDA's built-in types and functions for device code.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "emulator.h"

// clang-format off
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
// clang-format on

namespace emulator {

inline int lane() { return threadIdx.x % 32; }

uint64_t shuffle(unsigned mask, uint64_t bits, int source_lane);
unsigned ballot(unsigned mask, bool predicate);
unsigned match(unsigned mask, uint64_t bits);
void sync_warp(unsigned mask);

template <class T>
T shuffle_value(unsigned mask, T value, int source_lane) {
  static_assert(std::is_arithmetic_v<T>, "CUDA shuffles only numbers");
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source_lane);
  memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
concept AtomicWord =
    std::is_same_v<T, int> || std::is_same_v<T, unsigned> || std::is_same_v<T, unsigned long long>;

}  // namespace emulator

inline void __syncthreads(int line = __builtin_LINE()) { emulator::meet_block(line, false); }
inline int __syncthreads_count(int predicate, int line = __builtin_LINE()) {
  return emulator::meet_block(line, predicate);
}
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return emulator::meet_block(line, predicate) != 0;
}
inline int __syncthreads_and(int predicate, int line = __builtin_LINE()) {
  return emulator::meet_block(line, !predicate) == 0;
}
inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask); }
inline void __threadfence_system() {}

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle_value(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffle_value(mask, value, lane % width >= distance ? lane - distance : lane);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, int distance, int width = 32) {
  const int lane = emulator::lane();
  return emulator::shuffle_value(mask, value,
                                 lane % width + distance < width ? lane + distance : lane);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = emulator::lane(), source = lane ^ bits;
  return emulator::shuffle_value(mask, value, source / width > lane / width ? lane : source);
}

inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote) == mask; }
inline unsigned __match_any_sync(unsigned mask, uint64_t value) {
  return emulator::match(mask, value);
}

// Fibers only switch at barriers and warp-wide instructions, so plain updates are atomic.
#define EMULATED_ATOMIC(name, result)                   \
  template <emulator::AtomicWord T>                     \
  T name(T* address, std::type_identity_t<T> operand) { \
    const T old = *address;                             \
    *address = result;                                  \
    return old;                                         \
  }
EMULATED_ATOMIC(atomicAdd, static_cast<T>(static_cast<unsigned long long>(old) + operand))
EMULATED_ATOMIC(atomicMin, operand < old ? operand : old)
EMULATED_ATOMIC(atomicMax, operand > old ? operand : old)
EMULATED_ATOMIC(atomicOr, old | operand)
EMULATED_ATOMIC(atomicAnd, (old & operand))
EMULATED_ATOMIC(atomicExch, operand)
#undef EMULATED_ATOMIC

template <emulator::AtomicWord T>
T atomicCAS(T* address, std::type_identity_t<T> expected, std::type_identity_t<T> desired) {
  const T old = *address;
  if (old == expected) *address = desired;
  return old;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clz(int bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdividef(float x, float y) { return x / y; }
// glibc declares these two names, and does not export them.
#define __expf expf
#define __logf logf

template <class T>
T __ldg(const T* address) {
  return *address;
}

template <class T>
void __stwb(T* address, T value) {
  *address = value;
}
