// Reading rows that may have any strides.
#pragma once

#include "runtime/cpu/kernel.h"

namespace jagged::cpu {

// Calls `body.operator()<kBytes>()` with `bytes` if it is one of `kSizes`, and else with 0.
template <int64_t... kSizes, class Body>
void with_size(int64_t bytes, const Body& body) {
  const bool is_listed = ((bytes == kSizes && (body.template operator()<kSizes>(), true)) || ...);
  if (!is_listed) body.template operator()<0>();
}

template <int64_t kBytes>
JO_SHARED void copy_row(char* to, const char* from, int64_t bytes) {
  if constexpr (kBytes == 0) {
    copy_bytes(to, from, bytes);
  } else if constexpr (kBytes <= kVectorBytes) {
    memcpy(to, from, kBytes);
  } else {
    using Word = char __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));
#pragma GCC unroll 16
    for (int64_t at = 0; at < kBytes; at += kVectorBytes) {
      *reinterpret_cast<Word*>(to + at) = *reinterpret_cast<const Word*>(from + at);
    }
  }
}

// A matrix, or a stack of them, addressed by the bytes of its packed copy.
struct Source {
  using Read = void (*)(const Array&, char* to, int64_t from, int64_t size);

  const char* data;
  int64_t packed_bytes;  // What may be read straight from `data`: all, or nothing.
  const Array* array;
  Read read_apart = read_strided;

  explicit Source(const Array& rows)
      : data(static_cast<const char*>(rows.data)),
        packed_bytes(rows.is_packed() ? rows.bytes() : 0),
        array(&rows) {}

  // Where the copy has another float `dtype`. For one matrix, whose rows are packed.
  Source(const Array& rows, DType dtype) : Source(rows) {
    if (dtype != rows.dtype) packed_bytes = 0, read_apart = converter(rows.dtype, dtype);
  }

  // For reading so many `pieces`. If they are tiny and all over a matrix, its copy is made after
  // all, in `scratch`: that takes about as many bytes as their offsets, and a fraction of the time.
  Source(Pool& pool, const Array& rows, DType dtype, int64_t pieces, Scratch<char>& scratch);

  // Bytes of one matrix, and at least one. They are whole numbers, unless rows are just copied.
  JO_SHARED void read(char* to, int64_t from, int64_t size) const {
    if (packed_bytes > 0) {
      memcpy(to, data + from, size);
    } else {
      read_apart(*array, to, from, size);
    }
  }

 private:
  static void read_strided(const Array& array, char* to, int64_t from, int64_t size);
  static Read converter(DType from, DType to);
};

}  // namespace jagged::cpu
