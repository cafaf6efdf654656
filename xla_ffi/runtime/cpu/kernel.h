// What every CPU kernel includes.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "runtime/batch.h"
#include "runtime/cpu/memory.h"
#include "runtime/cpu/parallel.h"
#include "runtime/cpu/simd.h"
#include "runtime/fault.h"
#include "runtime/registry.h"

#define JO_CPU_KERNEL(name) JO_KERNEL(name, Pool, pool)
// For a kernel that can do better with a whole `batch` than the back end can. See `Registry`.
#define JO_CPU_BATCH_KERNEL(name) JO_BATCH_KERNEL(name, Pool, pool)
