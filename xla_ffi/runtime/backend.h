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
};

inline constexpr int kPoisonByte = 0x7f;

class Backend {
 public:
  virtual Status run(const Call& call, const Host& host) const noexcept = 0;
  virtual std::vector<std::string> kernels() const = 0;

 protected:
  ~Backend() = default;
};

}  // namespace jagged

// The one symbol that a back end exports.
extern "C" __attribute__((visibility("default"))) const jagged::Backend* jagged_backend();
