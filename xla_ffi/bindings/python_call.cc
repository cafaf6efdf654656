#include "bindings/python_call.h"

namespace jagged {
namespace {

std::vector<Array> arrays_of(PyObject* list, Array (*array_of)(PyObject*)) {
  const Py_ssize_t count = PyList_Size(list);
  if (count < 0) throw PythonError();
  std::vector<Array> arrays;
  arrays.reserve(count);
  for (Py_ssize_t i = 0; i < count; ++i) arrays.push_back(array_of(PyList_GetItem(list, i)));
  return arrays;
}

}  // namespace

// A tuple, such as the widths of several results, shapes the outputs and is of no use to a kernel.
std::vector<Param> params_of(PyObject* dict) {
  std::vector<Param> params;
  params.reserve(8);
  PyObject *name, *value;
  for (Py_ssize_t cursor = 0; PyDict_Next(dict, &cursor, &name, &value);) {
    if (PyTuple_Check(value) || PyList_Check(value)) continue;
    Param& param = params.emplace_back();
    param.name = text_of(name);
    if (PyUnicode_Check(value)) {
      param.kind = Param::kText;
      param.text = text_of(value);
    } else if (PyFloat_Check(value)) {
      param.kind = Param::kReal;
      param.real = PyFloat_AsDouble(value);
    } else {
      param.integer = integer_of(value);
    }
  }
  return params;
}

Array array_like(PyObject* code, PyObject* shape) {
  Array array;
  array.dtype = static_cast<DType>(integer_of(code));
  array.rank = static_cast<int>(PyTuple_Size(shape));
  if (array.rank < 0) throw PythonError();
  if (array.rank > kMaxRank) throw InvalidArgument("jagged-ops: too many batch axes");
  for (int axis = 0; axis < array.rank; ++axis) {
    array.shape[axis] = integer_of(PyTuple_GetItem(shape, axis));
  }
  return array;
}

Call call_of(PyObject* const* args, Array (*array_of)(PyObject*)) {
  return {text_of(args[0]), static_cast<int>(integer_of(args[1])), arrays_of(args[2], array_of),
          arrays_of(args[3], array_of), params_of(args[4])};
}

}  // namespace jagged
