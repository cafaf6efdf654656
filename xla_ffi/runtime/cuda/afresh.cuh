// nvcc works out each pointer's own element once, and keeps it in registers. A kernel that is short
// of those has the pointers that it seldom follows worked out afresh.
#pragma once

#include "runtime/cuda/ptx.cuh"
#include "runtime/pointer.h"

namespace jagged::cuda {

template <class T>
JO_DEVICE Pointer<T> afresh(const Pointer<T>& pointer) {
  return {pointer.at(own_place_afresh()), {}};
}

// For an `Index`, a `Matrix` or the like.
template <class View>
JO_DEVICE View afresh(View view) {
  view.data = afresh(view.data);
  return view;
}

}  // namespace jagged::cuda
