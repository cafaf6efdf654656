// Ownership and errors at the border with Python.
#pragma once

#include <Python.h>

#include <string_view>

#include "runtime/error.h"

namespace jagged {

// Thrown when a Python call has failed and has set the exception already.
struct PythonError : std::exception {};

class Owned {
 public:
  explicit Owned(PyObject* object) : object_(object) {
    if (!object) throw PythonError();
  }
  ~Owned() { Py_XDECREF(object_); }
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;

  operator PyObject*() const { return object_; }
  PyObject* release() { return Py_NewRef(object_); }

 private:
  PyObject* object_;
};

inline int64_t integer_of(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError();
  return value;
}

inline std::string_view text_of(PyObject* object) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) throw PythonError();
  return {text, static_cast<size_t>(size)};
}

// None, or null with the matching exception set.
inline PyObject* python_result(const Status& status) {
  if (status.ok()) return Py_NewRef(Py_None);
  if (!PyErr_Occurred()) {
    PyErr_SetString(status.code == Status::kInvalidArgument ? PyExc_ValueError
                    : status.code == Status::kOutOfMemory   ? PyExc_MemoryError
                                                            : PyExc_RuntimeError,
                    status.message.c_str());
  }
  return nullptr;
}

}  // namespace jagged
