// The adaptor from any kernel to torch. Nothing links to torch: tensors are read through their
// Python attributes, and its thread pool is found by name at run time.
#pragma once

#include <Python.h>

namespace jagged {

// attach_torch(library_path, dtype_codes)
PyObject* attach_torch(PyObject* module, PyObject* args);

// run_torch(kernel, batch_rank, inputs, outputs, params)
PyObject* run_torch(PyObject* module, PyObject* const* args, Py_ssize_t count);

// run_torch_cuda(kernel, batch_rank, inputs, outputs, params, stream, allocate_bytes)
PyObject* run_torch_cuda(PyObject* module, PyObject* const* args, Py_ssize_t count);

}  // namespace jagged
