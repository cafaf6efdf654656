// The Python functions through which torch runs any kernel. tensors.h explains their arguments.
#pragma once

#include <Python.h>

namespace jagged {

// attach_torch(library_path, exchange, dtypes, empty_on_cpu)
PyObject* attach_torch(PyObject* module, PyObject* args);

// attach_torch_cuda(device_type, hooks)
PyObject* attach_torch_cuda(PyObject* module, PyObject* args);

// launch_torch(kernel, batch_rank, operands, modes, result_specs, params) returns the results, or
// None if the operands are on several devices. `modes` has a byte for each operand: twice its
// `Layout`, plus 1 if it is updated in place.
PyObject* launch_torch(PyObject* module, PyObject* const* args, Py_ssize_t count);

// have_same_bits(x, y) compares the dtypes, shapes and bytes of two contiguous tensors on the CPU.
PyObject* have_same_bits(PyObject* module, PyObject* const* args, Py_ssize_t count);

}  // namespace jagged
