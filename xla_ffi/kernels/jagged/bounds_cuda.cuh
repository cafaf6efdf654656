#pragma once

#include "kernels/checks_cuda.cuh"
#include "kernels/jagged/bounds.h"

namespace jagged::cuda {

// Records bad offsets, and returns bounds that no kernel can stray by.
Bounds validated(Stream& stream, const Bounds& bounds);

}  // namespace jagged::cuda
