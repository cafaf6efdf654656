// The functions of torch's stable C interface that we call. They are looked up with `dlsym`, so
// that nothing links to torch.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>

namespace jagged {

// Each returns 0 on success. A tensor is given as the address of a pointer to its `TensorImpl`,
// since torch's `Tensor` is just that pointer.
struct TorchFunctions {
  static constexpr int32_t kCpu = 0, kCuda = 1;

  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                          void (*body)(int64_t, int64_t, void*), void* context);
  int32_t (*thread_count)(uint32_t* count);
  int32_t (*device_type)(void* const* tensor, int32_t* type);
  int32_t (*scalar_type)(void* const* tensor, int32_t* type);
  int32_t (*storage_bytes)(void* const* tensor, int64_t* bytes);
  int32_t (*storage_offset)(void* const* tensor, int64_t* elements);

  void attach(const char* library_path) {
    // A null handle searches the whole process, which covers a statically linked torch.
    void* library = dlopen(library_path, RTLD_LAZY | RTLD_NOLOAD);
    const auto find = [&]<class Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(library, name));
      if (!function) throw std::runtime_error("jagged-ops needs torch 2.10 or later");
    };
    find(parallel_for, "torch_parallel_for");
    find(thread_count, "torch_get_num_threads");
    find(device_type, "aoti_torch_get_device_type");
    find(scalar_type, "aoti_torch_get_dtype");
    find(storage_bytes, "aoti_torch_get_storage_size");
    find(storage_offset, "aoti_torch_get_storage_offset");
  }
};

inline TorchFunctions torch_functions;

}  // namespace jagged
