// All inline PTX. The emulator has its own version of each function, but for Hopper's.
#pragma once

#include "runtime/cuda/memory.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define JO_WARPGROUP_MMA
#endif

#ifndef __CUDACC__
#include <emulated_ptx.h>
#else

namespace jagged::cuda {

JO_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 4, 8 or 16 bytes from global to shared memory. Unless `is_read`, it writes 0.
template <int kBytes>
JO_DEVICE void copy_async(void* to, const void* from, bool is_read = true) {
  const int read = is_read ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(read));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(read), "n"(kBytes));
  }
}

// Makes a batch of the copies that the thread has started since the last one.
JO_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of the thread's batches but the last `kPending`.
template <int kPending = 0>
JO_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A warp reads four 8 by 8 matrices of halves from shared memory. Lane `i` names row `i % 8` of
// matrix `i / 8`.
template <bool kTransposed>
JO_DEVICE void load_matrices(uint32_t (&to)[4], const void* row) {
#define JO_LOAD(how)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
               : "r"(shared_address(row))                                                \
               : "memory")
  if constexpr (kTransposed) {
    JO_LOAD(".trans");
  } else {
    JO_LOAD("");
  }
#undef JO_LOAD
}

#define JO_FOR_HALF(T, instruction)           \
  if constexpr (std::is_same_v<T, Float16>) { \
    instruction("f16");                       \
  } else {                                    \
    instruction("bf16");                      \
  }

// A warp's sums[16, 8] += a[16, 16] * b[16, 8], of which a lane holds 4 floats, 4 pairs and 2
// pairs.
template <class T>
JO_DEVICE void warp_multiply(float* sums, const uint32_t* a, const uint32_t* b) {
#define JO_MULTIPLY(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  JO_FOR_HALF(T, JO_MULTIPLY)
#undef JO_MULTIPLY
}

// Two halves in a word, with the first in its low bits.
template <class T>
JO_DEVICE uint32_t narrow_pair(float first, float second) {
  uint32_t pair;
#define JO_NARROW(type) \
  asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first))
  JO_FOR_HALF(T, JO_NARROW)
#undef JO_NARROW
  return pair;
}

// 2^x to two ulps, with 0 in place of subnormal results.
JO_DEVICE float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

#ifdef JO_WARPGROUP_MMA

// Keeps the compiler from moving a register's uses across this point.
JO_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
JO_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

JO_DEVICE void fence_shared_for_groups() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
JO_DEVICE void fence_registers_for_group() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
JO_DEVICE void commit_to_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
JO_DEVICE void wait_for_group() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// clang-format off
#define JO_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define JO_SUMS_16(i) JO_SUMS_4(i), JO_SUMS_4(i + 4), JO_SUMS_4(i + 8), JO_SUMS_4(i + 12)
#define JO_SUMS_32 JO_SUMS_16(0), JO_SUMS_16(16)
#define JO_SUMS_64 JO_SUMS_32, JO_SUMS_16(32), JO_SUMS_16(48)
#define JO_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20," \
  "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define JO_NAMES_64 JO_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46," \
  "%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define JO_GROUP(type, columns, count, operands, ...)                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type        \
               " {" JO_NAMES_##count "}, " operands ";" : JO_SUMS_##count : __VA_ARGS__)
#define JO_SHARED_A "l"(a), "l"(b), "n"(int{kAdds}), "n"(int{kAByDepth}), "n"(int{kBByDepth})
#define JO_HELD_A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kBByDepth})
#define JO_SHARED_64(type) JO_GROUP(type, 64, 32, "%32, %33, %34, 1, 1, %35, %36", JO_SHARED_A)
#define JO_SHARED_128(type) JO_GROUP(type, 128, 64, "%64, %65, %66, 1, 1, %67, %68", JO_SHARED_A)
#define JO_HELD_64(type) JO_GROUP(type, 64, 32, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37", JO_HELD_A)
#define JO_HELD_128(type) JO_GROUP(type, 128, 64, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69", JO_HELD_A)
// clang-format on

// Four warps start sums[64, 64 or 128] += a[64, 16] * b, where both are described in shared memory.
template <class T, bool kAByDepth, bool kBByDepth, bool kAdds, int kCount>
JO_DEVICE void group_multiply(float (&sums)[kCount], uint64_t a, uint64_t b) {
  if constexpr (kCount == 32) {
    JO_FOR_HALF(T, JO_SHARED_64)
  } else {
    JO_FOR_HALF(T, JO_SHARED_128)
  }
}

// The same with `a` in registers, as for `warp_multiply`.
template <class T, bool kBByDepth, int kCount>
JO_DEVICE void group_multiply(float (&sums)[kCount], const uint32_t* a, uint64_t b) {
  if constexpr (kCount == 32) {
    JO_FOR_HALF(T, JO_HELD_64)
  } else {
    JO_FOR_HALF(T, JO_HELD_128)
  }
}

#endif

}  // namespace jagged::cuda

#endif
