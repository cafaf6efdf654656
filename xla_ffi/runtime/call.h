// One call of a kernel, in the flat form that both bindings reduce their framework's call to.
// Kernels see it through the view that is written from their declaration.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/views.h"

namespace jagged {

inline constexpr int kMaxRank = 12;

struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int rank = 0;
  int64_t shape[kMaxRank];
  // In elements, and never negative. Where one makes no difference, it is that of a packed array.
  int64_t strides[kMaxRank];
  Across element_steps;  // See pointer.h. Only the CUDA back end sets them.

  static Array packed(void* data, DType dtype, std::span<const int64_t> shape);
  static Array of(const Index& index);

#ifdef JO_CUDA_BACKEND
  Pointer<void> pointer() const { return {static_cast<char*>(data), element_steps}; }
  void point_to(const Pointer<void>& own) { data = own.first, element_steps = own.steps; }
#else
  void* pointer() const { return data; }
  void point_to(void* own) { data = own; }
#endif

  // Gives the packed stride to the axes that are `ignored`, or that have no second element.
  void set_strides(bool ignored);
  // Whether the axes from `first_axis` on are packed.
  bool is_packed(int first_axis = 0) const;
  // The same, for rank 2 or more, if the last two axes are swapped. Other axes do not count.
  bool is_transposed() const;

  // Whether every row starts at a multiple of `word_bytes` of its size.
  bool has_aligned_rows() const;

  int64_t size() const;
  int64_t bytes() const { return size() * bytes_of(dtype); }
  Index index() const;
  Matrix matrix() const;
};

struct Param {
  std::string_view name;
  enum Kind { kInteger, kReal, kText } kind = kInteger;
  int64_t integer = 0;
  double real = 0;
  std::string_view text = {};
};

// Every array starts with `batch_rank` axes. The back end deals with those (see batch.h), so a
// kernel only ever sees `batch_rank == 0`. Results are packed.
struct Call {
  std::string_view kernel;
  int batch_rank = 0;
  std::vector<Array> inputs;
  std::vector<Array> outputs;
  std::vector<Param> params;

  const Param* find(std::string_view name) const {
    for (const Param& param : params) {
      if (param.name == name) return &param;
    }
    return nullptr;
  }

  // Replaces the parameter of that name, or adds it.
  void set(const Param& param);
};

}  // namespace jagged
