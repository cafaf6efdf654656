// What every CPU kernel includes.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "runtime/call.h"
#include "runtime/cpu/memory.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd.h"
#include "runtime/fault.h"
#include "runtime/registry.h"

namespace jagged::cpu {

using Kernels = Registry<void (*)(const Call&, Pool&)>;

}  // namespace jagged::cpu

// Defines a kernel. Its name ends in a version, because exported programs keep it.
#define JO_CPU_KERNEL(name)                                                    \
  static void name(const Call& call, Pool& pool);                              \
  [[maybe_unused]] static const bool name##_added = Kernels::add(#name, name); \
  static void name(const Call& call, [[maybe_unused]] Pool& pool)
