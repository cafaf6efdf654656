// Where an array lies.
//
// On CUDA one launch serves the elements of a batch, side by side along the grid's z axis. So there
// a pointer also knows how far apart they lie, and a kernel that follows it reaches its block's own
// element. Launch code cannot follow one. On the CPU it is a plain pointer.
#pragma once

#include <cstddef>
#include <type_traits>

#include "runtime/portable.h"

namespace jagged {

#ifdef JO_CUDA_BACKEND

JO_SHARED unsigned own_element() {
#if defined(__CUDA_ARCH__) || defined(JO_EMULATED)
  return blockIdx.z;
#else
  return 0;
#endif
}

template <class T>
struct Pointer {
  char* first = nullptr;
  int64_t step = 0;  // In bytes.

  Pointer() = default;
  JO_SHARED constexpr Pointer(std::nullptr_t) {}
  JO_SHARED Pointer(char* first, int64_t step) : first(first), step(step) {}
  JO_STEP Pointer(T* own) : first(static_cast<char*>(const_cast<void*>(untyped(own)))) {}
  template <class U, class = std::enable_if_t<std::is_convertible_v<U*, T*>>>
  JO_SHARED Pointer(const Pointer<U>& other) : first(other.first), step(other.step) {}

  JO_SHARED explicit operator bool() const { return first != nullptr; }
  JO_STEP operator T*() const { return reinterpret_cast<T*>(first + own_element() * step); }

 private:
  static JO_SHARED const void* untyped(const void* own) { return own; }
};

// For kernels.
template <class To, class T>
JO_SHARED To* follow(const Pointer<T>& pointer) {
  return reinterpret_cast<To*>(pointer.first + own_element() * pointer.step);
}

template <class To, class T>
Pointer<To> pointer_cast(const Pointer<T>& pointer, int64_t skipped_bytes = 0) {
  return {pointer.first + skipped_bytes, pointer.step};
}

template <class T>
const char* first_address(const Pointer<T>& pointer) {
  return pointer.first;
}

// Every element's address is a multiple of each power of two that divides this.
template <class T>
uintptr_t address_bits(const Pointer<T>& pointer) {
  return reinterpret_cast<uintptr_t>(pointer.first) | pointer.step;
}

#else

template <class T>
using Pointer = T*;

template <class To, class T>
JO_SHARED To* follow(T* pointer) {
  return static_cast<To*>(pointer);
}

template <class To>
To* pointer_cast(void* pointer, int64_t skipped_bytes = 0) {
  return reinterpret_cast<To*>(static_cast<char*>(pointer) + skipped_bytes);
}

inline const char* first_address(const char* pointer) { return pointer; }

#endif

}  // namespace jagged
