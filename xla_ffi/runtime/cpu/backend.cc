#include "runtime/backend.h"

#include "runtime/cpu/float_mode.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

void run_element(const Call& call, int64_t element, Pool& pool) {
  const Call slice = call.batch_element(element);
  try {
    Kernels::call(call.kernel, slice, pool);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(error.what() + (" (batch element " + std::to_string(element) + ")"));
  }
}

// Threads go to the batch when its elements are many or small, and into each element otherwise.
void run_batch(const Call& call, Pool& pool) {
  const int64_t size = call.batch_size();
  if (size == 0) return;
  const Call first = call.batch_element(0);
  int64_t bytes = 0;
  for (const Array& array : first.inputs) bytes += array.bytes();
  for (const Array& array : first.outputs) bytes += array.bytes();
  if (size < 4 * pool.threads() && bytes > 2 * kTaskBytes) {
    for (int64_t element = 0; element < size; ++element) run_element(call, element, pool);
    return;
  }
  constexpr int64_t kCallCostInBytes = 2048;
  parallel_for(pool, size, grain_for(bytes + kCallCostInBytes), [&](int64_t begin, int64_t end) {
    SerialPool serial;
    for (int64_t element = begin; element < end; ++element) run_element(call, element, serial);
  });
}

class CpuBackend final : public Backend {
 public:
  Status run(const Call& call, const Host& host) const noexcept override {
    return status_of([&] {
      const StandardFloatMode mode;
      for (const Array& output : call.outputs) {
        prefer_huge_pages(output.data, output.bytes());
        if (host.poison) set_bytes(output.data, kPoisonByte, output.bytes());
      }
      if (call.batch_rank == 0) {
        Kernels::call(call.kernel, call, *host.pool);
      } else {
        run_batch(call, *host.pool);
      }
    });
  }

  std::vector<std::string> kernels() const override { return Kernels::names(); }
};

}  // namespace
}  // namespace jagged::cpu

const jagged::Backend* jagged_backend() {
  static const jagged::cpu::CpuBackend backend;
  return &backend;
}
