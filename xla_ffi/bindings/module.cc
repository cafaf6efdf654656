// The Python module `xla_ffi._bindings`.
#include "bindings/backends.h"
#include "bindings/python.h"
#include "bindings/torch.h"
#include "bindings/xla.h"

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

// Best first.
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

PyObject* set_poison(PyObject*, PyObject* on) {
  return PyBool_FromLong(poison_outputs.exchange(on == Py_True));
}

PyObject* cpu_handler(PyObject*, PyObject*) {
  return PyCapsule_New(xla_cpu_handler(), nullptr, nullptr);
}

PyMethodDef methods[] = {
    {"runnable_isas", runnable_isas, METH_NOARGS, nullptr},
    {"dtype_names", dtype_names, METH_NOARGS, nullptr},
    {"load_cpu", load_cpu, METH_O, nullptr},
    {"cpu_kernels", cpu_kernels, METH_NOARGS, nullptr},
    {"set_poison", set_poison, METH_O, nullptr},
    {"xla_cpu_handler", cpu_handler, METH_NOARGS, nullptr},
    {"attach_torch", attach_torch, METH_VARARGS, nullptr},
    {"run_torch", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(run_torch)),
     METH_FASTCALL, nullptr},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_bindings", nullptr, -1, methods, {}, {}, {}, {}};

}  // namespace
}  // namespace jagged

PyMODINIT_FUNC PyInit__bindings() { return PyModule_Create(&jagged::module); }
