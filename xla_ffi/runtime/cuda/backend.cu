#include <sstream>

#include "runtime/backend.h"
#include "runtime/cuda/kernel.cuh"

namespace jagged::cuda {
namespace {

// Kernels choose their words by shapes alone, so that where an array lies never changes a result.
void expect_aligned(const Array& array) {
  const int64_t row_bytes = bytes_of(array.dtype) * (array.rank ? array.shape[array.rank - 1] : 1);
  if (array.bytes() > 0 && reinterpret_cast<uintptr_t>(array.data) % word_bytes(row_bytes) != 0) {
    throw InvalidArgument("jagged-ops: an array is not aligned to 16 bytes");
  }
}

void run_element(const Call& call, const Host& host, int64_t batch_element) {
  Stream stream(host, batch_element);
  for (const Array& input : call.inputs) expect_aligned(input);
  for (const Array& output : call.outputs) {
    expect_aligned(output);
    if (host.poison) stream.set_bytes(output.data, kPoisonByte, output.bytes());
  }
  Kernels::call(call.kernel, call, stream);
}

class CudaBackend final : public DeviceBackend {
 public:
  Status run(const Call& call, const Host& host) const noexcept override {
    return status_of([&] {
      const auto stream = static_cast<cudaStream_t>(host.stream);
      raise_recorded_fault(stream, false);
      if (call.batch_rank == 0) {
        run_element(call, host, -1);
      } else {
        // The elements follow each other on the stream, so they share the scratch space.
        for (int64_t element = 0, size = call.batch_size(); element < size; ++element) {
          run_element(call.batch_element(element), host, element);
        }
      }
      if (host.blocking) raise_recorded_fault(stream, true);
    });
  }

  int64_t scratch_bytes(const Call& call) const noexcept override {
    Stream dry;
    // Whatever stops the dry run will stop the real one at the same place, and is raised then.
    status_of([&] {
      if (call.batch_size() == 0) return;
      Call shapes = call.batch_element(0);
      for (Array& input : shapes.inputs) input.data = dry_address();
      for (Array& output : shapes.outputs) output.data = dry_address();
      Kernels::call(shapes.kernel, shapes, dry);
    });
    return dry.scratch_needed();
  }

  Status check_errors() const noexcept override { return status_of(wait_and_raise_on_all_devices); }

  std::vector<std::string> kernels() const override { return Kernels::names(); }

  std::vector<std::string> architectures() const override {
    std::vector<std::string> names;
    std::istringstream numbers(JO_CUDA_ARCHS);
    for (std::string number; numbers >> number;) names.push_back("sm_" + number);
    return names;
  }
};

}  // namespace
}  // namespace jagged::cuda

const jagged::Backend* jagged_backend() {
  static const jagged::cuda::CudaBackend backend;
  return &backend;
}
