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

// A reference to a function object, for code that need not be compiled once for each.
template <class... Args>
class Callback {
 public:
  template <class Body>
  Callback(const Body& body)
      : body_(&body),
        call_([](const void* own, Args... args) { (*static_cast<const Body*>(own))(args...); }) {}

  void operator()(Args... args) const { call_(body_, args...); }

 private:
  const void* body_;
  void (*call_)(const void*, Args...);
};

// Rethrows the exception of the earliest task that threw, so the first bad position is reported.
void parallel_tasks(Pool& pool, int64_t count, Callback<int64_t> task);

// Calls `body(begin, end)` on ranges of `grain` items that cover [0, size).
template <class Body>
void parallel_for(Pool& pool, int64_t size, int64_t grain, const Body& body) {
  parallel_tasks(pool, ceil_div(size, grain),
                 [&](int64_t task) { body(task * grain, lesser(size, (task + 1) * grain)); });
}

}  // namespace jagged::cpu
