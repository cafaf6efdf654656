// Reads a `Call` from Python objects.
#pragma once

#include "bindings/python.h"
#include "runtime/call.h"

namespace jagged {

// An array without data, from a dtype's code and a tuple.
Array array_like(PyObject* code, PyObject* shape);

std::vector<Param> params_of(PyObject* dict);

// `args` are kernel, batch_rank, inputs, outputs and params.
Call call_of(PyObject* const* args, Array (*array_of)(PyObject*));

}  // namespace jagged
