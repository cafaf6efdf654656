// The adaptor from any kernel to torch. tensors.h explains the arguments.
#pragma once

#include <Python.h>

namespace jagged {

// attach_torch(library_path, dtypes, empty_on_cpu)
PyObject* attach_torch(PyObject* module, PyObject* args);

// attach_torch_cuda(hooks, takes_cpu)
PyObject* attach_torch_cuda(PyObject* module, PyObject* args);

// launch_torch(kernel, batch_rank, operands, modes, result_specs, params): the results, or None if
// the operands are on several devices. An operand's mode is a byte: twice its layout, plus 1 if it
// is updated.
PyObject* launch_torch(PyObject* module, PyObject* const* args, Py_ssize_t count);

}  // namespace jagged
