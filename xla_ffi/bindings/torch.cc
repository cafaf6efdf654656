#include "bindings/torch.h"

#include <dlfcn.h>

#include "bindings/backends.h"
#include "bindings/python.h"

namespace jagged {
namespace {

// Both functions are in torch's stable C interface, from 2.10.
class TorchPool final : public Pool {
 public:
  void attach(const char* library_path) {
    void* library = dlopen(library_path, RTLD_LAZY | RTLD_NOLOAD);
    // A null handle searches the whole process, which covers a statically linked torch.
    parallel_for_ = reinterpret_cast<ParallelFor>(dlsym(library, "torch_parallel_for"));
    thread_count_ = reinterpret_cast<ThreadCount>(dlsym(library, "torch_get_num_threads"));
    if (!parallel_for_ || !thread_count_) {
      throw std::runtime_error("jagged-ops needs torch 2.10 or later");
    }
  }

  int threads() const override {
    uint32_t count = 1;
    thread_count_(&count);
    return static_cast<int>(count);
  }

  void run(int64_t count, Task task, void* closure) override {
    struct Job {
      Task task;
      void* closure;
    } job{task, closure};
    const auto run_range = [](int64_t begin, int64_t end, void* context) {
      const Job& job = *static_cast<Job*>(context);
      for (int64_t index = begin; index < end; ++index) job.task(job.closure, index);
    };
    if (parallel_for_(0, count, 1, run_range, &job) != 0) {
      throw std::runtime_error("jagged-ops: torch's thread pool failed");
    }
  }

 private:
  using ParallelFor = int32_t (*)(int64_t, int64_t, int64_t, void (*)(int64_t, int64_t, void*),
                                  void*);
  using ThreadCount = int32_t (*)(uint32_t*);
  ParallelFor parallel_for_ = nullptr;
  ThreadCount thread_count_ = nullptr;
};

TorchPool pool;
PyObject *dtype_codes, *data_ptr_name, *dtype_name, *shape_name;

Array array_of(PyObject* tensor) {
  Array array;
  array.data = PyLong_AsVoidPtr(Owned(PyObject_CallMethodObjArgs(tensor, data_ptr_name, nullptr)));
  PyObject* code = PyDict_GetItem(dtype_codes, Owned(PyObject_GetAttr(tensor, dtype_name)));
  if (!code) throw InvalidArgument("jagged-ops: a tensor has an unsupported dtype");
  array.dtype = static_cast<DType>(integer_of(code));
  const Owned shape(PyObject_GetAttr(tensor, shape_name));
  array.rank = static_cast<int>(PyTuple_Size(shape));
  if (array.rank < 0) throw PythonError();
  if (array.rank > kMaxRank) throw InvalidArgument("jagged-ops: too many batch axes");
  for (int axis = 0; axis < array.rank; ++axis) {
    array.shape[axis] = integer_of(PyTuple_GetItem(shape, axis));
  }
  if (!array.data && array.bytes() > 0) throw InvalidArgument("jagged-ops: a tensor has no data");
  return array;
}

std::vector<Array> arrays_of(PyObject* tensors) {
  const Py_ssize_t count = PyList_Size(tensors);
  if (count < 0) throw PythonError();
  std::vector<Array> arrays;
  arrays.reserve(count);
  for (Py_ssize_t i = 0; i < count; ++i) arrays.push_back(array_of(PyList_GetItem(tensors, i)));
  return arrays;
}

// A tuple, such as the widths of several results, shapes the outputs and is of no use to a kernel.
std::vector<Param> params_of(PyObject* dict) {
  std::vector<Param> params;
  params.reserve(8);
  PyObject *name, *value;
  for (Py_ssize_t cursor = 0; PyDict_Next(dict, &cursor, &name, &value);) {
    if (PyTuple_Check(value) || PyList_Check(value)) continue;
    Param& param = params.emplace_back();
    param.name = text_of(name);
    if (PyUnicode_Check(value)) {
      param.kind = Param::kText;
      param.text = text_of(value);
    } else if (PyFloat_Check(value)) {
      param.kind = Param::kReal;
      param.real = PyFloat_AsDouble(value);
    } else {
      param.integer = integer_of(value);
    }
  }
  return params;
}

}  // namespace

PyObject* attach_torch(PyObject*, PyObject* args) {
  const char* library_path;
  PyObject* codes;
  if (!PyArg_ParseTuple(args, "sO!", &library_path, &PyDict_Type, &codes)) return nullptr;
  return python_result(status_of([&] {
    pool.attach(library_path);
    data_ptr_name = Owned(PyUnicode_InternFromString("data_ptr")).release();
    dtype_name = Owned(PyUnicode_InternFromString("dtype")).release();
    shape_name = Owned(PyUnicode_InternFromString("shape")).release();
    dtype_codes = Py_NewRef(codes);
  }));
}

PyObject* run_torch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Call call;
  Status status = status_of([&] {
    if (count != 5 || !dtype_codes) throw std::runtime_error("run_torch: called wrongly");
    call.kernel = text_of(args[0]);
    call.batch_rank = static_cast<int>(integer_of(args[1]));
    call.inputs = arrays_of(args[2]);
    call.outputs = arrays_of(args[3]);
    call.params = params_of(args[4]);
  });
  if (status.ok()) {
    PyThreadState* thread = PyEval_SaveThread();
    status = cpu_backend.load()->run(call, {&pool, poison_outputs});
    PyEval_RestoreThread(thread);
  }
  return python_result(status);
}

}  // namespace jagged
