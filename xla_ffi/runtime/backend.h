// A back end is a shared library of kernels: one for each instruction set, and one for CUDA.
// Separate libraries keep the linker from merging one instruction set's code into another's.
#pragma once

#include <string>
#include <vector>

#include "runtime/call.h"
#include "runtime/error.h"
#include "runtime/pool.h"

namespace jagged {

// What the calling framework lends to a kernel.
struct Host {
  Pool* pool = nullptr;
  bool poison = false;  // Spoil outputs first, so that tests see any element left unwritten.

  // For CUDA. The stream's device is the current one.
  void* stream = nullptr;
  void* scratch = nullptr;
  int64_t scratch_bytes = 0;
  bool blocking = false;  // Wait for the kernel, so that its own call raises its fault.
};

inline constexpr int kPoisonByte = 0x7f;

class Backend {
 public:
  virtual Status run(const Call& call, const Host& host) const noexcept = 0;
  virtual std::vector<std::string> kernels() const = 0;

 protected:
  ~Backend() = default;
};

class DeviceBackend : public Backend {
 public:
  // The scratch space that `run` needs. It depends on shapes and parameters, and needs no device.
  virtual int64_t scratch_bytes(const Call& call) const noexcept = 0;
  // Takes a fault of the stream's device, if one shows already.
  virtual Status poll_errors(void* stream) const noexcept = 0;
  // Waits for the calls made so far, on every device, and takes a recorded fault.
  virtual Status check_errors() const noexcept = 0;
  // Those that have run a kernel.
  virtual std::vector<int> devices() const = 0;
  virtual std::vector<std::string> architectures() const = 0;

 protected:
  ~DeviceBackend() = default;
};

}  // namespace jagged

// The one symbol that a back end exports.
extern "C" __attribute__((visibility("default"))) const jagged::Backend* jagged_backend();
