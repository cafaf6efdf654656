#pragma once

#include "kernels/jagged/bounds.h"
#include "kernels/shared/checks_cuda.cuh"

namespace jagged::cuda {

// Records bad offsets, and returns bounds that no kernel can stray by.
Bounds validated(Stream& stream, const Bounds& bounds);

}  // namespace jagged::cuda
