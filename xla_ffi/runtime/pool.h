// The host framework's threads, as a CPU kernel sees them.
#pragma once

#include <cstdint>

namespace jagged {

class Pool {
 public:
  using Task = void (*)(void* closure, int64_t task) noexcept;

  virtual int threads() const = 0;
  // Runs tasks [0, count), each once, on any threads, and returns when all are done.
  virtual void run(int64_t count, Task task, void* closure) = 0;

 protected:
  ~Pool() = default;
};

class SerialPool final : public Pool {
 public:
  int threads() const override { return 1; }
  void run(int64_t count, Task task, void* closure) override {
    for (int64_t i = 0; i < count; ++i) task(closure, i);
  }
};

}  // namespace jagged
