// Runs an eager call of an op from a recipe for its kind of arguments. See _shortcuts.py.
#pragma once

#include <Python.h>

namespace jagged {

// attach_shortcuts(plain_types, is_grad_enabled, is_autocasting, saving_is_watched, switches,
// settings). A shortcut is taken only while all `switches` return something false, and each
// (object, name, value) of `settings` holds. For a call that needs a gradient, `saving_is_watched`
// is one more switch. Calls under autocast have recipes of their own.
PyObject* attach_shortcuts(PyObject* module, PyObject* args);

// new_shortcut(record, sizes): a function of (args, kwargs) that gives the op's result, or None.
// `record(names, values, is_size)` gives a recipe or None. `sizes` is the set of the positions and
// names of the ints that a recipe leaves open.
PyObject* new_shortcut(PyObject* module, PyObject* args);

}  // namespace jagged
