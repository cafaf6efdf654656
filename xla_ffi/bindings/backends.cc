#include "bindings/backends.h"

#include <dlfcn.h>

namespace jagged {

const Backend* open_backend(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* entry = library ? dlsym(library, "jagged_backend") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return reinterpret_cast<decltype(&jagged_backend)>(entry)();
}

}  // namespace jagged
