// A back end that has server.cc run its calls. JAGGED_OPS_ARM_PIPES names the two descriptors.
#include "runtime/backend.h"
#include "wire.h"

namespace jagged::arm {
namespace {

Wire connected() {
  int in = -1, out = -1;
  sscanf(getenv("JAGGED_OPS_ARM_PIPES"), "%d %d", &in, &out);
  return {fdopen(in, "r"), fdopen(out, "w")};
}

class Proxy final : public Backend {
 public:
  Status run(const Call& call, const Host&) const noexcept override {
    Status status;
    const Status of_pipes = status_of([&] { status = exchange(call); });
    return of_pipes.ok() ? status : of_pipes;
  }

  std::vector<std::string> kernels() const override { return {}; }

 private:
  static Status exchange(const Call& call) {
    static const Wire wire = connected();
    wire.send(call.kernel);
    wire.send_plain(call.batch_rank);
    for (const auto* arrays : {&call.inputs, &call.outputs}) {
      wire.send_plain(arrays->size());
      for (const Array& array : *arrays) wire.send_plain(array), wire.send(memory_of(array));
    }
    wire.send_plain(call.params.size());
    for (const Param& own : call.params)
      wire.send_plain(own), wire.send(own.name), wire.send(own.text);

    const Status status{wire.receive_plain<Status::Code>(), wire.receive()};
    for (const auto* arrays : {&call.inputs, &call.outputs}) {
      for (const Array& array : *arrays) {
        const std::string bytes = wire.receive();
        if (bytes != memory_of(array)) memcpy(array.data, bytes.data(), bytes.size());
      }
    }
    return status;
  }
};

}  // namespace
}  // namespace jagged::arm

const jagged::Backend* jagged_backend() {
  static const jagged::arm::Proxy proxy;
  return &proxy;
}
