// The adaptor from any kernel to torch. Nothing links to torch: tensors are read through their
// Python attributes, and its thread pool is found by name at run time.
#pragma once

#include <Python.h>

namespace jagged {

// attach_torch(library_path, dtype_codes, dtypes_by_name, new_tensor)
PyObject* attach_torch(PyObject* module, PyObject* args);

// launch_torch(kernel, operands, result_specs, params): the results, or None if an operand is not
// on the CPU. For calls without batch axes, it does the work around `run_torch` too.
PyObject* launch_torch(PyObject* module, PyObject* const* args, Py_ssize_t count);

// run_torch(kernel, batch_rank, inputs, outputs, params)
PyObject* run_torch(PyObject* module, PyObject* const* args, Py_ssize_t count);

// run_torch_cuda(kernel, batch_rank, inputs, outputs, params, stream, allocate_bytes)
PyObject* run_torch_cuda(PyObject* module, PyObject* const* args, Py_ssize_t count);

}  // namespace jagged
