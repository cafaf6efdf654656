#include "runtime/call.h"

#include <algorithm>
#include <cmath>
#include <complex>

namespace jagged {
namespace {

Array batch_slice(const Array& array, const Array& full, int batch_rank, int64_t element) {
  Array slice{array.data, array.dtype, array.rank - batch_rank};
  std::copy_n(array.shape + batch_rank, slice.rank, slice.shape);
  int64_t stride = slice.bytes(), offset = 0;
  for (int axis = batch_rank - 1; axis >= 0; --axis) {
    if (array.shape[axis] != 1) offset += element % full.shape[axis] * stride;
    element /= full.shape[axis];
    stride *= array.shape[axis];
  }
  slice.data = static_cast<char*>(array.data) + offset;
  return slice;
}

}  // namespace

void throw_unmet(const char* expectation) {
  throw UnmetExpectation(std::string("expected ") + expectation);
}

int64_t Array::bytes() const {
  if (std::find(shape, shape + rank, 0) != shape + rank) return 0;
  int64_t total = bytes_of(dtype);
  for (int axis = 0; axis < rank; ++axis) total *= shape[axis];
  return total;
}

Index Array::index() const {
  expect(rank == 1 && (dtype == DType::kInt32 || dtype == DType::kInt64),
         "a vector of int32 or int64");
  return {data, shape[0], dtype == DType::kInt64};
}

Matrix Array::matrix() const {
  expect(rank == 2, "a matrix");
  return {data, shape[0], shape[1], dtype};
}

const Array& Call::input(size_t position) const {
  expect(position < inputs.size(), "more operands");
  return inputs[position];
}

const Array& Call::output(size_t position) const {
  expect(position < outputs.size(), "more results");
  return outputs[position];
}

const Param& Call::param(std::string_view name) const {
  for (const Param& candidate : params) {
    if (candidate.name == name) return candidate;
  }
  throw UnmetExpectation("expected the parameter " + std::string(name));
}

int64_t Call::integer(std::string_view name) const {
  const Param& found = param(name);
  // JAX may hand over a program that it has cached for the equal float.
  const bool is_whole = found.kind == Param::kReal && std::abs(found.real) < 0x1p63 &&
                        found.real == std::trunc(found.real);
  if (is_whole) return static_cast<int64_t>(found.real);
  expect(found.kind == Param::kInteger, "an integer parameter");
  return found.integer;
}

double Call::real(std::string_view name) const {
  const Param& found = param(name);
  expect(found.kind != Param::kText, "a numeric parameter");
  return found.kind == Param::kReal ? found.real : static_cast<double>(found.integer);
}

std::string_view Call::text(std::string_view name) const {
  const Param& found = param(name);
  expect(found.kind == Param::kText, "a text parameter");
  return found.text;
}

Fill Call::fill(std::string_view name, DType dtype) const {
  const double value = real(name);
  switch (dtype) {
    case DType::kBool:
      return Fill::of<uint8_t>(value != 0);
    case DType::kInt8:
    case DType::kUint8:
      return Fill::of(static_cast<uint8_t>(integer(name)));
    case DType::kInt16:
    case DType::kUint16:
      return Fill::of(static_cast<uint16_t>(integer(name)));
    case DType::kInt32:
    case DType::kUint32:
      return Fill::of(static_cast<uint32_t>(integer(name)));
    case DType::kInt64:
    case DType::kUint64:
      return Fill::of(integer(name));
    case DType::kComplex64:
      return Fill::of(std::complex<float>(static_cast<float>(value)));
    case DType::kComplex128:
      return Fill::of(std::complex<double>(value));
    case DType::kFloat8:
    case DType::kComplex32:
      expect(value == 0, "a fill of 0 for this dtype");
      return {};
    default:
      return dispatch_float(
          dtype, [&]<class T>(T) { return Fill::of(narrow<T>(static_cast<Accum<T>>(value))); });
  }
}

int64_t Call::batch_size() const {
  const Array& full = output(0);
  auto check = [&](const std::vector<Array>& arrays, bool may_broadcast) {
    for (const Array& array : arrays) {
      expect(batch_rank >= 0 && array.rank >= batch_rank, "batch axes on every array");
      for (int axis = 0; axis < batch_rank; ++axis) {
        expect(array.shape[axis] == full.shape[axis] || (may_broadcast && array.shape[axis] == 1),
               "batch axes that broadcast");
      }
    }
  };
  check(outputs, false);
  check(inputs, true);
  int64_t size = 1;
  for (int axis = 0; axis < batch_rank; ++axis) size *= full.shape[axis];
  return size;
}

Call Call::batch_element(int64_t element) const {
  Call slice = *this;
  slice.batch_rank = 0;
  for (auto* arrays : {&slice.inputs, &slice.outputs}) {
    for (Array& array : *arrays) array = batch_slice(array, outputs[0], batch_rank, element);
  }
  return slice;
}

}  // namespace jagged
