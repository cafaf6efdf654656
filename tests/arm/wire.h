// Calls and their results through a pipe. Both ends are 64-bit and little-endian.
#pragma once

#include <cstdio>
#include <stdexcept>
#include <string>

#include "runtime/call.h"

namespace jagged::arm {

struct Wire {
  FILE *in, *out;

  void send(std::string_view bytes) const {
    const size_t size = bytes.size();
    fwrite(&size, sizeof size, 1, out);
    if (size > 0) fwrite(bytes.data(), 1, size, out);
  }

  std::string receive() const {
    fflush(out);
    size_t size;
    if (fread(&size, sizeof size, 1, in) != 1) throw std::runtime_error("the other end is gone");
    std::string bytes(size, '\0');
    if (fread(bytes.data(), 1, size, in) != size) throw std::runtime_error("the other end is gone");
    return bytes;
  }

  // Pointers in it mean nothing at the other end.
  template <class T>
  void send_plain(const T& value) const {
    send({reinterpret_cast<const char*>(&value), sizeof value});
  }

  template <class T>
  T receive_plain() const {
    T value;
    memcpy(static_cast<void*>(&value), receive().data(), sizeof value);
    return value;
  }
};

// From the first element to the last, with any gaps.
inline std::string_view memory_of(const Array& array) {
  int64_t span = array.size() > 0;
  for (int axis = 0; span > 0 && axis < array.rank; ++axis) {
    span += (array.shape[axis] - 1) * array.strides[axis];
  }
  return {static_cast<const char*>(array.data), static_cast<size_t>(span * bytes_of(array.dtype))};
}

}  // namespace jagged::arm
