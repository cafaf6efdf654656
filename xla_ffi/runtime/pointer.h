// Where an array lies.
//
// On CUDA one launch serves the elements of a batch, side by side along the grid's y and z axes. So
// there a pointer also knows how far apart they lie, and a kernel that follows it reaches its
// block's own element. Launch code cannot follow one. On the CPU it is a plain pointer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "runtime/portable.h"

namespace jagged {

// A number for each of those axes: a place among the elements, a count of them, or a step in bytes.
struct Across {
  uint32_t y = 0, z = 0;

  bool operator==(const Across&) const = default;
};

#ifdef JO_CUDA_BACKEND

JO_SHARED Across own_place() {
#if defined(__CUDA_ARCH__) || defined(JO_EMULATED)
  return {blockIdx.y, blockIdx.z};
#else
  return {};
#endif
}

template <class T>
struct Pointer {
  char* first = nullptr;
  Across steps;

  Pointer() = default;
  // Without `constexpr`, nvcc 13.0 crashes.
  JO_SHARED constexpr Pointer(std::nullptr_t) {}
  JO_SHARED Pointer(char* first, Across steps) : first(first), steps(steps) {}
  JO_STEP Pointer(T* own) : first(static_cast<char*>(const_cast<void*>(untyped(own)))) {}
  template <class U, class = std::enable_if_t<std::is_convertible_v<U*, T*>>>
  JO_SHARED Pointer(const Pointer<U>& other) : first(other.first), steps(other.steps) {}

  JO_SHARED char* at(Across place) const {
    return first + uint64_t{place.y} * steps.y + uint64_t{place.z} * steps.z;
  }
  JO_SHARED explicit operator bool() const { return first != nullptr; }
  JO_STEP operator T*() const { return reinterpret_cast<T*>(at(own_place())); }

 private:
  static JO_SHARED const void* untyped(const void* own) { return own; }
};

// For kernels.
template <class To, class T>
JO_SHARED To* follow(const Pointer<T>& pointer) {
  return reinterpret_cast<To*>(pointer.at(own_place()));
}

template <class To, class T>
Pointer<To> pointer_cast(const Pointer<T>& pointer, int64_t skipped_bytes = 0) {
  return {pointer.first + skipped_bytes, pointer.steps};
}

template <class T>
const char* first_address(const Pointer<T>& pointer) {
  return pointer.first;
}

// Every element's address is a multiple of each power of two that divides this.
template <class T>
uintptr_t address_bits(const Pointer<T>& pointer) {
  return reinterpret_cast<uintptr_t>(pointer.first) | pointer.steps.y | pointer.steps.z;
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
inline uintptr_t address_bits(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

#endif

}  // namespace jagged
