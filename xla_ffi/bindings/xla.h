// The adaptor from any kernel to XLA's FFI. One handler serves every target, and finds its kernel
// in the attribute `kernel`.
#pragma once

namespace jagged {

void* xla_cpu_handler();

// Where a CUDA kernel's scratch space comes from.
enum class ScratchFrom { kAllocator, kLastResult };

void* xla_cuda_handler(ScratchFrom scratch);

}  // namespace jagged
