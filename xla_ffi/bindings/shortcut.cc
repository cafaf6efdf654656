// The cache of recipes behind the eager fast path, and the keys into it. See shortcut.h.
#include "bindings/shortcut.h"

#include <algorithm>
#include <memory>
#include <unordered_map>

#include "bindings/recipe.h"

namespace jagged {
namespace {

struct Setting {
  PyObject *object, *name, *value;
};

PyObject *plain_type, *parameter_type, *is_grad_enabled, *is_autocasting, *saving_is_watched;
std::vector<PyObject*> switches;
std::vector<Setting> settings;
const Name kIsNeg("is_neg"), kRequiresGrad("requires_grad");

bool is_on(PyObject* function) {
  return PyObject_IsTrue(Owned(PyObject_CallNoArgs(function))) != 0;
}

// Whether no torch mode, transform or profiler is active that would need to see the call.
bool is_unwatched() {
  return std::ranges::none_of(switches, is_on) &&
         std::ranges::all_of(settings, [](const Setting& setting) {
           return Owned(PyObject_GetAttr(setting.object, setting.name)) == setting.value;
         });
}

// A call's flattened arguments, and a cache key made of everything that a recipe may depend on.
class Arguments {
 public:
  std::vector<Value> values;
  std::vector<bool> is_size;
  std::string key;
  Device device;

  explicit Arguments(Py_ssize_t count) {
    values.reserve(count + 1);  // There is usually one result as well.
    is_size.reserve(count);
    key.reserve(160 + 32 * count);
  }

  // The `add` functions return false for an argument that the fast path cannot handle.
  bool add(PyObject* object, bool may_be_size) {
    if (PyTuple_Check(object) && !PyTuple_CheckExact(object)) return add_fields(object);
    Value& value = values.emplace_back();
    value.object = object;
    PyObject* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    is_size.push_back(may_be_size && PyLong_CheckExact(object));
    if (type == plain_type || type == parameter_type) return add_tensor(value);
    add_to_key(type);
    if (PyLong_CheckExact(object)) {
      if (!may_be_size) return add_to_key(integer_of(object));
      value.size = integer_of(object);
      return value.size > 0 && value.size <= INT32_MAX;
    }
    if (PyFloat_CheckExact(object)) return add_to_key(PyFloat_AsDouble(object));
    if (PyUnicode_CheckExact(object)) return add_text_to_key(object);
    return (object == Py_None || PyBool_Check(object)) && add_to_key(object);
  }

  bool add_text_to_key(PyObject* object) {
    const std::string_view text = text_of(object);
    add_to_key(text.size());
    key.append(text);
    return true;
  }

 private:
  template <class T>
  bool add_to_key(T part) {
    key.append(reinterpret_cast<const char*>(&part), sizeof part);
    return true;
  }

  // Prepared indices are named tuples. Their fields are flattened into the arguments.
  bool add_fields(PyObject* tuple, int depth = 0) {
    add_to_key(Py_TYPE(tuple)), add_to_key(PyTuple_Size(tuple));
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple); ++i) {
      PyObject* field = PyTuple_GetItem(tuple, i);
      if (!(PyTuple_Check(field) ? depth < 2 && add_fields(field, depth + 1) : add(field, false)))
        return false;
    }
    return true;
  }

  bool add_tensor(Value& value) {
    const std::optional<Tensor> found = tensor_on_cpu_or_cuda(value.object);
    if (!found) return false;
    const Tensor& tensor = value.tensor = *found;
    const Array& array = tensor.array;
    if (array.rank == 0 || array.size() == 0 || array.dtype >= DType::kComplex32) return false;
    if (std::exchange(has_tensor_, true) && tensor.device != device) return false;
    device = tensor.device;
    const bool is_float = array.dtype >= DType::kFloat8;
    // No public function negates bytes lazily, and a served model has many tables of them.
    if (array.dtype != DType::kUint8 && kIsNeg.call_on(value.object) == Py_True) return false;
    value.size = array.shape[0];
    add_to_key(tensor.dtype), add_to_key(array.rank),
        add_to_key(value.size == 1);  // An extent of 1 may broadcast.
    const bool requires_grad =
        is_float && kRequiresGrad.of(value.object) == Py_True && is_on(is_grad_enabled);
    // A recipe saves tensors for backward in other shapes than the op does, and activation
    // checkpointing compares those shapes.
    if (requires_grad && is_on(saving_is_watched)) return false;
    add_to_key(requires_grad);
    for (int axis = 1; axis < array.rank; ++axis) add_to_key(array.shape[axis]);
    return true;
  }

  bool has_tensor_ = false;
};

class Shortcut {
 public:
  Shortcut(PyObject* record, PyObject* sizes)
      : record_(Py_NewRef(record)), sizes_(Py_NewRef(sizes)) {
    for (int position = 0; position < kMaxSizes; ++position) {
      is_size_at_[position] = is_size(Owned(PyLong_FromLong(position)));
    }
  }

  std::optional<Owned> call(PyObject* args, PyObject* kwargs) {
    Arguments arguments(max<Py_ssize_t>(PyTuple_Size(args), 0) + PyDict_Size(kwargs));
    bool is_covered = false;
    status_of([&] { is_covered = is_unwatched() && read(args, kwargs, arguments); });
    if (!is_covered) {
      PyErr_Clear();
      return {};
    }
    const std::shared_ptr<const Recipe> recipe = recipe_for(arguments, args, kwargs);
    return recipe ? recipe->follow(arguments.values, arguments.device) : std::nullopt;
  }

 private:
  // Only this many leading arguments can be symbolic sizes. Later ones are part of the key.
  static constexpr int kMaxSizes = 64;

  struct Entry {
    bool is_recorded = false;
    std::shared_ptr<const Recipe>
        recipe;  // Shared, because another thread may evict the entry while the recipe is running.
  };

  bool is_size(PyObject* place) const { return PySet_Contains(sizes_, place) == 1; }

  bool read(PyObject* args, PyObject* kwargs, Arguments& arguments) const {
    const Py_ssize_t count = PyTuple_Size(args);
    if (count < 0) return false;
    for (Py_ssize_t i = 0; i < count; ++i) {
      if (!arguments.add(PyTuple_GetItem(args, i), i < kMaxSizes && is_size_at_[i])) return false;
    }
    arguments.key += is_on(is_autocasting);
    PyObject *name, *value;
    for (Py_ssize_t cursor = 0; PyDict_Next(kwargs, &cursor, &name, &value);) {
      // A null pointer separates the keywords, as no type or dtype has that address.
      arguments.key.append(sizeof(void*), '\0');
      arguments.add_text_to_key(name);
      if (!arguments.add(value, PyLong_CheckExact(value) && is_size(name))) return false;
    }
    return true;
  }

  // Recording costs as much as several calls, so it waits until a signature is seen a second time.
  std::shared_ptr<const Recipe> recipe_for(const Arguments& arguments, PyObject* args,
                                           PyObject* kwargs) {
    const auto found = entries_.find(arguments.key);
    if (found == entries_.end()) {
      constexpr size_t kMaxEntries = 256;
      if (entries_.size() >= kMaxEntries) std::exchange(entries_, {});
      entries_[arguments.key];
      return nullptr;
    }
    if (found->second.is_recorded) return found->second.recipe;
    const Py_ssize_t count = std::ssize(arguments.values);
    const Owned is_size(PyTuple_New(count));
    for (Py_ssize_t i = 0; i < count; ++i) {
      PyTuple_SetItem(is_size, i, PyBool_FromLong(arguments.is_size[i]));
    }
    Owned description(PyObject_CallFunctionObjArgs(record_, args, kwargs, +is_size, nullptr));
    Entry entry{true, nullptr};
    if (description != Py_None)
      status_of([&] { entry.recipe = std::make_shared<Recipe>(std::move(description)); });
    // A description that cannot be parsed just leaves the signature without a recipe.
    PyErr_Clear();
    return (entries_[arguments.key] = entry).recipe;
  }

  const Owned record_, sizes_;
  bool is_size_at_[kMaxSizes];
  std::unordered_map<std::string, Entry> entries_;
};

Shortcut* shortcut_in(PyObject* capsule) {
  return static_cast<Shortcut*>(PyCapsule_GetPointer(capsule, nullptr));
}

PyObject* take(PyObject* capsule, PyObject* const* args, Py_ssize_t count) {
  PyObject* result = nullptr;
  const Status status = status_of([&] {
    if (count != 2 || !PyDict_Check(args[1])) throw std::runtime_error("shortcut: called wrongly");
    if (auto found = shortcut_in(capsule)->call(args[0], args[1])) result = found->release();
  });
  return result ? result : python_result(status);
}

PyMethodDef take_definition{"shortcut", fast_call(take), METH_FASTCALL, nullptr};

}  // namespace

PyObject* attach_shortcuts(PyObject*, PyObject* args) {
  PyObject *functions, *triples;
  if (!PyArg_ParseTuple(Py_NewRef(args), "(OO)OOOO!O!", &plain_type, &parameter_type,
                        &is_grad_enabled, &is_autocasting, &saving_is_watched, &PyTuple_Type,
                        &functions, &PyTuple_Type, &triples)) {
    return nullptr;
  }
  for (Py_ssize_t i = 0; i < PyTuple_Size(functions); ++i)
    switches.push_back(PyTuple_GetItem(functions, i));
  for (Py_ssize_t i = 0; i < PyTuple_Size(triples); ++i) {
    Setting& setting = settings.emplace_back();
    if (!PyArg_ParseTuple(PyTuple_GetItem(triples, i), "OOO", &setting.object, &setting.name,
                          &setting.value)) {
      return nullptr;
    }
  }
  return python_result({});
}

PyObject* new_shortcut(PyObject*, PyObject* args) {
  PyObject *record, *sizes, *function = nullptr;
  if (!PyArg_ParseTuple(args, "OO!", &record, &PyFrozenSet_Type, &sizes)) return nullptr;
  const Status status = status_of([&] {
    const Owned capsule(PyCapsule_New(new Shortcut(record, sizes), nullptr,
                                      [](PyObject* pointer) { delete shortcut_in(pointer); }));
    function = Owned(PyCFunction_New(&take_definition, capsule)).release();
  });
  return function ? function : python_result(status);
}

}  // namespace jagged
