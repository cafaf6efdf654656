// A `Pool` on torch's intra-op threads.
#pragma once

#include "bindings/torch_functions.h"
#include "runtime/pool.h"

namespace jagged {

class TorchPool final : public Pool {
 public:
  int threads() const override {
    uint32_t count = 1;
    torch_functions.thread_count(&count);
    return static_cast<int>(count);
  }

  void run(int64_t count, Task task, void* closure) override {
    struct Job {
      Task task;
      void* closure;
    } job{task, closure};
    const auto run_range = [](int64_t begin, int64_t end, void* context) {
      const Job& job = *static_cast<Job*>(context);
      for (int64_t index = begin; index < end; ++index) job.task(job.closure, index);
    };
    if (torch_functions.parallel_for(0, count, 1, run_range, &job) != 0) {
      throw std::runtime_error("jagged-ops: torch's thread pool failed");
    }
  }
};

}  // namespace jagged
