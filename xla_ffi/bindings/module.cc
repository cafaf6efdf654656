// The Python extension module `xla_ffi._bindings`: its table of functions, and the small ones that
// load back ends, list kernels and switch settings.
#include "bindings/backends.h"
#include "bindings/deferred.h"
#include "bindings/python_call.h"
#include "bindings/shortcut.h"
#include "bindings/torch.h"
#include "bindings/transposed.h"
#include "bindings/xla.h"
#include "migrations/programs.h"

namespace jagged {
namespace {

PyObject* list_of(const std::vector<std::string>& texts) {
  PyObject* list = PyList_New(0);
  const Status status = status_of([&] {
    if (!list) throw PythonError();
    for (const std::string& text : texts) {
      if (PyList_Append(list, Owned(PyUnicode_FromString(text.c_str()))) != 0) throw PythonError();
    }
  });
  if (status.ok()) return list;
  Py_XDECREF(list);
  return python_result(status);
}

// The instruction sets that this processor supports, best first.
PyObject* runnable_isas(PyObject*, PyObject*) {
#ifdef __x86_64__
  std::vector<std::string> isas;
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("f16c");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    isas.push_back("avx512");
  }
  if (avx2) isas.push_back("avx2");
  isas.push_back("baseline");
  return list_of(isas);
#else
  return list_of({"neon"});
#endif
}

PyObject* dtype_names(PyObject*, PyObject*) {
  std::vector<std::string> names;
  for (const DTypeInfo& dtype : kDTypes) names.push_back(dtype.name);
  return list_of(names);
}

PyObject* load_cpu(PyObject*, PyObject* path) {
  return python_result(status_of([&] { cpu_backend = open_backend(text_of(path).data()); }));
}

PyObject* cpu_kernels(PyObject*, PyObject*) { return list_of(cpu_backend.load()->kernels()); }

PyObject* replaced_kernels(PyObject*, PyObject*) { return list_of(migrations::replaced_kernels()); }

PyObject* set_poison(PyObject*, PyObject* on) {
  return PyBool_FromLong(poison_outputs.exchange(on == Py_True));
}

template <auto kHandlerOf>
PyObject* xla_handler(PyObject*, PyObject* kind) {
  void* handler = nullptr;
  const Status status = status_of([&] { handler = kHandlerOf(text_of(kind)); });
  return status.ok() ? PyCapsule_New(handler, nullptr, nullptr) : python_result(status);
}

PyObject* name_cuda_library(PyObject*, PyObject* path) {
  return python_result(status_of([&] { set_cuda_library(std::string(text_of(path))); }));
}

template <auto kList>
PyObject* cuda_list(PyObject*, PyObject*) {
  std::vector<std::string> texts;
  const Status status = status_of([&] { texts = (cuda_backend().*kList)(); });
  return status.ok() ? list_of(texts) : python_result(status);
}

PyObject* set_cuda_blocking(PyObject*, PyObject* on) {
  return PyBool_FromLong(cuda_blocks.exchange(on == Py_True));
}

// Builds arrays with no data from a list of (dtype code, shape) pairs.
std::vector<Array> arrays_like(PyObject* list) {
  std::vector<Array> arrays;
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    int code;
    PyObject* shape;
    if (!PyArg_ParseTuple(PyList_GetItem(list, i), "iO", &code, &shape)) throw PythonError();
    int64_t extents[kMaxRank];
    const size_t rank = read_extents(shape, extents);
    arrays.push_back(Array::packed(nullptr, DType(code), {extents, rank}));
  }
  return arrays;
}

PyObject* cuda_scratch_bytes(PyObject*, PyObject* const* args, Py_ssize_t count) {
  int64_t bytes = 0;
  const Status status = status_of([&] {
    if (count != 5) throw std::runtime_error("cuda_scratch_bytes: called wrongly");
    Call call{text_of(args[0]), static_cast<int>(integer_of(args[1])), arrays_like(args[2]),
              arrays_like(args[3]), params_of(args[4])};
    transpose_operands(call);
    bytes = cuda_backend().scratch_bytes(call);
  });
  return status.ok() ? PyLong_FromLongLong(bytes) : python_result(status);
}

// Clears the fault of every device and raises the first, as one bad batch often reaches several.
PyObject* check_cuda_errors(PyObject*, PyObject*) {
  if (!cuda_is_open()) return python_result({});
  PyThreadState* thread = PyEval_SaveThread();
  Status first;
  for (size_t left = cuda_backend().devices().size(); left > 0; --left) {
    const RecordedFault fault = cuda_backend().check_errors();
    if (fault.status.ok()) break;
    const Status status = defer_recorded(fault, 0);
    if (first.ok()) first = status;
  }
  PyEval_RestoreThread(thread);
  return python_result(first);
}

PyObject* cuda_devices(PyObject*, PyObject*) {
  PyObject* list = PyList_New(0);
  if (!list || !cuda_is_open()) return list;
  for (const int device : cuda_backend().devices()) {
    PyList_Append(list, Owned(PyLong_FromLong(device)));
  }
  return list;
}

PyMethodDef methods[] = {
    {"runnable_isas", runnable_isas, METH_NOARGS, nullptr},
    {"dtype_names", dtype_names, METH_NOARGS, nullptr},
    {"load_cpu", load_cpu, METH_O, nullptr},
    {"cpu_kernels", cpu_kernels, METH_NOARGS, nullptr},
    {"replaced_kernels", replaced_kernels, METH_NOARGS, nullptr},
    {"set_poison", set_poison, METH_O, nullptr},
    {"xla_cpu_handler", xla_handler<xla_cpu_handler>, METH_O, nullptr},
    {"defer_errors", defer_errors, METH_O, nullptr},
    {"set_fault_sink", set_fault_sink, METH_O, nullptr},
    {"attach_torch", attach_torch, METH_VARARGS, nullptr},
    {"launch_torch", fast_call(launch_torch), METH_FASTCALL, nullptr},
    {"have_same_bits", fast_call(have_same_bits), METH_FASTCALL, nullptr},
    {"attach_shortcuts", attach_shortcuts, METH_VARARGS, nullptr},
    {"new_shortcut", new_shortcut, METH_VARARGS, nullptr},
    {"set_cuda_library", name_cuda_library, METH_O, nullptr},
    {"cuda_kernels", cuda_list<&DeviceBackend::kernels>, METH_NOARGS, nullptr},
    {"cuda_archs", cuda_list<&DeviceBackend::architectures>, METH_NOARGS, nullptr},
    {"set_cuda_blocking", set_cuda_blocking, METH_O, nullptr},
    {"cuda_scratch_bytes", fast_call(cuda_scratch_bytes), METH_FASTCALL, nullptr},
    {"check_cuda_errors", check_cuda_errors, METH_NOARGS, nullptr},
    {"cuda_devices", cuda_devices, METH_NOARGS, nullptr},
    {"xla_cuda_handler", xla_handler<xla_cuda_handler>, METH_O, nullptr},
    {"attach_torch_cuda", attach_torch_cuda, METH_VARARGS, nullptr},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_bindings", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace jagged

PyMODINIT_FUNC PyInit__bindings() { return PyModule_Create(&jagged::module); }
