#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace jagged::cuda {

inline void check_cuda(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  std::string message =
      std::string("jagged-ops: CUDA failed to ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice) {
    message += ". Rebuild jagged-ops with JAGGED_OPS_CUDA_ARCHS=native";
  }
  throw std::runtime_error(message);
}

}  // namespace jagged::cuda
