// Reads the parts of a `Call` from Python objects.
#pragma once

#include "bindings/python.h"
#include "runtime/call.h"

namespace jagged {

// Reads a tuple of at most `kMaxRank` ints, and returns their number.
int read_extents(PyObject* tuple, int64_t* extents);

std::vector<Param> params_of(PyObject* dict);

}  // namespace jagged
