#include <sstream>

#include "runtime/backend.h"
#include "runtime/cuda/kernel.cuh"
#include "runtime/runner.h"

namespace jagged::cuda {
namespace {

template <class Step>
struct EachItem {
  Step step;
  int64_t items;

  JO_DEVICE void operator()(int64_t i) const { step(step.at(i / items), i % items); }
};

template <class W>
struct RepeatNumber {
  const W* number;
  W* out;

  JO_DEVICE void operator()(int64_t i) const { out[i] = *number; }
};

// See runner.h.
class Machine {
 public:
  using Context = Stream;

  struct Report {
    Faults faults;
    bool names_elements = false;

    JO_DEVICE void operator()(int64_t element, const Fault& fault) const {
      Faults own = faults;
      if (names_elements) own.batch_element = element;
      own.record(fault, names_elements ? element : 0);
    }
  };

  explicit Machine(Stream& stream) : stream_(stream) {}

  Stream& context() const { return stream_; }
  Report report(std::string_view name, bool names_elements) const {
    return {stream_.faults(name), names_elements};
  }

  void* scratch(int64_t count, int64_t bytes_each) { return stream_.reserve(count, bytes_each); }

  template <class Step>
  void for_each(int64_t elements, int64_t items, const Step& step) const {
    cuda::for_each(stream_, elements * items, EachItem<Step>{step, items});
  }

  void clear(void* data, int64_t bytes) const { stream_.set_bytes(data, 0, bytes); }

  void fill(const Matrix& matrix, const char* number) const {
    const int64_t bytes = bytes_of(matrix.dtype);
    dispatch_word(bytes, [&]<class W>(W) {
      const RepeatNumber<W> repeat{reinterpret_cast<const W*>(number), matrix.as<W>()};
      cuda::for_each(stream_, matrix.rows * matrix.width, repeat);
    });
  }

  // An element's launches take as long as moving megabytes, but joined offsets have to be sorted.
  static bool is_worth_joining(int64_t elements, int64_t, int64_t bytes) {
    return elements >= 8 && bytes <= 1 << 20;
  }

  bool has_no_slack(const Batch&, const steps::Batched<Report>&) const { return false; }

  // The elements follow each other on the stream, so they share the scratch space.
  template <class Body>
  void in_turn(const Batch& batch, const Body& body) {
    Call element = batch.element(0);
    const int64_t mark = stream_.scratch_mark(), size = stream_.is_dry() ? 1 : batch.size();
    for (int64_t number = 0; number < size; ++number) {
      batch.move(element, number);
      stream_.begin_element(batch.names_elements() ? number : -1, mark);
      body(*this, element, number);
    }
  }

  template <class Body>
  void side_by_side(const Batch& batch, const Body& body) {
    in_turn(batch, body);
  }

 private:
  Stream& stream_;
};

// Kernels choose their words by shapes alone, so that where an array lies never changes a result.
// Only those that take a table look at its address.
void expect_aligned(const Call& call) {
  const Batch batch(call);
  if (batch.size() == 0) return;
  Roles roles;
  // Operands that do not fit are refused later, in the kernel's name.
  if (!status_of([&] { roles = Registry<Stream>::find(call.kernel).roles(batch.element(0)); }).ok())
    return;
  bool aligned = std::ranges::all_of(call.outputs, &Array::has_aligned_rows);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    aligned &= roles.inputs[i].layout == Layout::kTable || call.inputs[i].has_aligned_rows();
  }
  if (!aligned) throw InvalidArgument("jagged-ops: an array is not aligned to 16 bytes");
}

class CudaBackend final : public DeviceBackend {
 public:
  Status run(const Call& call, const Host& host) const noexcept override {
    return status_of([&] {
      const auto queue = static_cast<cudaStream_t>(host.stream);
      raise_recorded_fault(queue, false);
      expect_aligned(call);
      const bool is_idle = [&] {
        Stream stream(host);
        for (const Array& output : call.outputs) {
          if (host.poison) stream.set_bytes(output.data, kPoisonByte, output.bytes());
        }
        Machine machine(stream);
        Runner<Machine>::run(machine, call);
        return stream.is_idle();
      }();
      // An XLA command buffer refuses a call that queues nothing.
      if (is_idle && host.scratch && host.scratch_bytes > 0) {
        check_cuda(cudaMemsetAsync(host.scratch, 0, 1, queue), "fill an array");
      }
      note_call(queue);
      if (host.blocking) raise_recorded_fault(queue, true);
    });
  }

  int64_t scratch_bytes(const Call& call) const noexcept override {
    Stream dry;
    // Whatever stops the dry run will stop the real one at the same place, and is raised then.
    status_of([&] {
      Call shapes = call;
      // A table's alignment may decide the launches, so that is kept.
      for (Array& input : shapes.inputs) {
        input.data =
            static_cast<char*>(dry_address()) + reinterpret_cast<uintptr_t>(input.data) % 16;
      }
      for (Array& output : shapes.outputs) output.data = dry_address();
      Machine machine(dry);
      Runner<Machine>::run(machine, shapes);
    });
    return dry.scratch_needed();
  }

  Status poll_errors(void* stream) const noexcept override {
    return status_of([&] { raise_recorded_fault(static_cast<cudaStream_t>(stream), false); });
  }

  Status check_errors() const noexcept override { return status_of(wait_and_raise_on_all_devices); }

  std::vector<int> devices() const override { return devices_in_use(); }

  std::vector<std::string> kernels() const override { return Registry<Stream>::names(); }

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
