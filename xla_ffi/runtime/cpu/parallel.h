// The parallel loop. Kernels cut their work by shapes and data alone wherever the cut could change
// a result, which makes results independent of the number of threads.
#pragma once

#include <cstdint>

#include "runtime/pool.h"
#include "runtime/portable.h"

namespace jagged::cpu {

// Memory traffic that makes a task worth handing to another thread, and that still fits in L2.
inline constexpr int64_t kTaskBytes = 256 << 10;

inline int64_t grain_for(int64_t bytes_per_item) {
  return greater<int64_t>(1, kTaskBytes / greater<int64_t>(1, bytes_per_item));
}

// Rethrows the exception of the earliest task that threw, so the first bad position is reported.
void run_tasks(Pool& pool, int64_t count, void (*task)(const void*, int64_t), const void* closure);

template <class Body>
void parallel_tasks(Pool& pool, int64_t count, const Body& body) {
  run_tasks(
      pool, count,
      [](const void* closure, int64_t task) { (*static_cast<const Body*>(closure))(task); }, &body);
}

// Calls `body(begin, end)` on ranges of `grain` items that cover [0, size).
template <class Body>
void parallel_for(Pool& pool, int64_t size, int64_t grain, const Body& body) {
  parallel_tasks(pool, ceil_div(size, grain),
                 [&](int64_t task) { body(task * grain, lesser(size, (task + 1) * grain)); });
}

}  // namespace jagged::cpu
