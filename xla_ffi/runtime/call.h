// One call of a kernel, in the form that both bindings reduce their framework's call to.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/views.h"

namespace jagged {

inline constexpr int kMaxRank = 12;

struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int rank = 0;
  int64_t shape[kMaxRank] = {};

  int64_t bytes() const;
  Index index() const;
  Matrix matrix() const;
};

struct Param {
  std::string_view name;
  enum Kind { kInteger, kReal, kText } kind = kInteger;
  int64_t integer = 0;
  double real = 0;
  std::string_view text;
};

// Every array starts with `batch_rank` axes, over which inputs of extent 1 broadcast. The back end
// walks those axes, so a kernel only ever sees `batch_rank == 0`.
struct Call {
  std::string_view kernel;
  int batch_rank = 0;
  std::vector<Array> inputs;
  std::vector<Array> outputs;
  std::vector<Param> params;

  const Array& input(size_t position) const;
  const Array& output(size_t position) const;

  int64_t integer(std::string_view name) const;
  bool flag(std::string_view name) const { return integer(name) != 0; }
  double real(std::string_view name) const;
  std::string_view text(std::string_view name) const;
  Fill fill(std::string_view name, DType dtype) const;

  // The number of batch elements, after checking that the batch axes broadcast.
  int64_t batch_size() const;
  Call batch_element(int64_t element) const;

 private:
  const Param& param(std::string_view name) const;
};

}  // namespace jagged
