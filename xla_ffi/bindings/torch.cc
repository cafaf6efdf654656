// Parses the arguments of the Python functions that torch.h declares.
#include "bindings/torch.h"

#include <algorithm>
#include <cstring>

#include "bindings/python_call.h"
#include "bindings/tensors.h"

namespace jagged {

PyObject* attach_torch(PyObject*, PyObject* args) {
  const char* library_path;
  PyObject *exchange, *dtypes, *empty;
  if (!PyArg_ParseTuple(args, "sOO!O", &library_path, &exchange, &PyDict_Type, &dtypes, &empty))
    return nullptr;
  return python_result(status_of([&] { attach_tensors(library_path, exchange, dtypes, empty); }));
}

PyObject* attach_torch_cuda(PyObject*, PyObject* args) {
  PyObject* hooks;
  int device_type;
  if (!PyArg_ParseTuple(args, "iO!", &device_type, &PyTuple_Type, &hooks)) return nullptr;
  return python_result(status_of([&] { attach_cuda(device_type, hooks); }));
}

PyObject* launch_torch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  PyObject* results = nullptr;
  Status ran;
  const Status decoded = status_of([&] {
    if (count != 6) throw std::runtime_error("launch_torch: called wrongly");
    Call call{text_of(args[0]), static_cast<int>(integer_of(args[1])), {}, {}, params_of(args[5])};
    const Owned operands(PySequence_Tuple(args[2])), specs(PySequence_Tuple(args[4]));
    const char* modes = PyBytes_AsString(args[3]);
    if (!modes || PyBytes_Size(args[3]) != PyTuple_Size(operands)) throw PythonError();
    std::optional<Launch> launch;
    for (Py_ssize_t i = 0; i < PyTuple_Size(operands); ++i) {
      PyObject* operand = PyTuple_GetItem(operands, i);
      const Tensor tensor = tensor_of(operand);
      if (!launch) launch.emplace(call, tensor.device, PyTuple_Size(operands));
      if (!launch->add_input(operand, tensor, Layout(modes[i] / 2), modes[i] % 2)) return;
    }
    Owned outputs(PyList_New(PyTuple_Size(specs)));
    for (Py_ssize_t i = 0; i < PyTuple_Size(specs); ++i) {
      PyObject *shape, *dtype;
      if (!PyArg_UnpackTuple(PyTuple_GetItem(specs, i), "spec", 2, 2, &shape, &dtype)) {
        throw PythonError();
      }
      int64_t extents[kMaxRank];
      const size_t rank = read_extents(shape, extents);
      PyList_SetItem(outputs, i, launch.value().add_result(dtype, {extents, rank}));
    }
    ran = launch.value().run();
    if (ran.ok()) results = outputs.release();
  });
  return results ? results : python_result(decoded.ok() ? ran : decoded);
}

PyObject* have_same_bits(PyObject*, PyObject* const* args, Py_ssize_t count) {
  bool same = false;
  const Status status = status_of([&] {
    if (count != 2) throw std::runtime_error("have_same_bits: called wrongly");
    const Array x = tensor_of(args[0]).array, y = tensor_of(args[1]).array;
    same = x.dtype == y.dtype && std::equal(x.shape, x.shape + x.rank, y.shape, y.shape + y.rank) &&
           x.is_packed() && y.is_packed() &&
           (x.bytes() == 0 || std::memcmp(x.data, y.data, x.bytes()) == 0);
  });
  return status.ok() ? PyBool_FromLong(same) : python_result(status);
}

}  // namespace jagged
