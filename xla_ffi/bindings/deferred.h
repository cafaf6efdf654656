// Bad data in XLA's CPU calls can be recorded in place of being raised. A program that fails loses
// the buffers that were donated to it, and one that goes on does not.
#pragma once

#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>

#include "runtime/call.h"
#include "runtime/error.h"

namespace jagged {

class DeferredErrors {
 public:
  bool enable(bool on) { return enabled_.exchange(on); }

  // What the call is to report. If that is nothing, its results are 0. The first fault is kept.
  Status defer(const Call& call, Status status) {
    if (status.code != Status::kInvalidArgument || !enabled_) return status;
    for (const Array& output : call.outputs) {
      if (output.size() > 0) std::memset(output.data, 0, output.bytes());
    }
    const std::lock_guard lock(mutex_);
    if (first_.ok()) first_ = std::move(status);
    return {};
  }

  Status take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(first_, {});
  }

 private:
  std::atomic<bool> enabled_{false};
  std::mutex mutex_;
  Status first_;
};

inline DeferredErrors deferred_errors;

}  // namespace jagged
