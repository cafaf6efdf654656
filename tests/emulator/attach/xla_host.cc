// Runs the shipped CUDA handlers on XLA's CPU platform, which has no stream and no device memory.
#include <cstdlib>

#include "xla/ffi/api/c_api.h"

namespace {

XLA_FFI_Handler* handlers[3];

template <int kSlot>
XLA_FFI_Error* run(XLA_FFI_CallFrame* frame) {
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = nullptr;
    return nullptr;
  };
  api.XLA_FFI_DeviceMemory_Allocate = [](auto* args) -> XLA_FFI_Error* {
    args->data = std::malloc(args->size);
    return nullptr;
  };
  api.XLA_FFI_DeviceMemory_Free = [](auto* args) -> XLA_FFI_Error* {
    std::free(args->data);
    return nullptr;
  };
  XLA_FFI_CallFrame own = *frame;
  own.api = &api;
  return handlers[kSlot](&own);
}

}  // namespace

extern "C" __attribute__((visibility("default"))) XLA_FFI_Handler* on_host(XLA_FFI_Handler* handler,
                                                                           int slot) {
  handlers[slot] = handler;
  return slot == 0 ? run<0> : slot == 1 ? run<1> : run<2>;
}
