#include "bindings/torch.h"

#include <dlfcn.h>

#include <optional>

#include "bindings/backends.h"
#include "bindings/python_call.h"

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
PyObject *dtype_codes, *dtypes_by_name, *new_tensor;
PyObject *data_ptr_name, *dtype_name, *shape_name, *is_cpu_name, *contiguous_name;

PyObject* call_method(PyObject* object, PyObject* name) {
  return PyObject_CallMethodObjArgs(object, name, nullptr);
}

Array array_without_data(PyObject* dtype, PyObject* shape) {
  PyObject* code = PyDict_GetItem(dtype_codes, dtype);
  if (!code) throw InvalidArgument("jagged-ops: a tensor has an unsupported dtype");
  return array_like(code, shape);
}

Array with_data_of(PyObject* tensor, Array array) {
  array.data = PyLong_AsVoidPtr(Owned(call_method(tensor, data_ptr_name)));
  if (!array.data && array.bytes() > 0) throw InvalidArgument("jagged-ops: a tensor has no data");
  return array;
}

Array array_of(PyObject* tensor) {
  return with_data_of(tensor, array_without_data(Owned(PyObject_GetAttr(tensor, dtype_name)),
                                                 Owned(PyObject_GetAttr(tensor, shape_name))));
}

// Appends a new tensor to `tensors`, from a shape and a dtype or its name.
Array new_result(PyObject* spec, PyObject* tensors) {
  PyObject *shape, *given_dtype;
  if (!PyArg_UnpackTuple(spec, "spec", 2, 2, &shape, &given_dtype)) throw PythonError();
  const Owned dtype(PyObject_GetItem(dtypes_by_name, given_dtype));
  const Array array = array_without_data(dtype, shape);
  const Owned sizes(PySequence_Tuple(shape)), strides(PyTuple_New(array.rank));
  for (int64_t axis = array.rank - 1, stride = 1; axis >= 0; --axis) {
    PyTuple_SetItem(strides, axis, Owned(PyLong_FromLongLong(stride)).release());
    if (array.shape[axis] < 0 ||
        __builtin_mul_overflow(stride, greater<int64_t>(array.shape[axis], 1), &stride)) {
      throw InvalidArgument("jagged-ops: a result's size is negative, or overflows");
    }
  }
  const Owned tensor(PyObject_CallFunctionObjArgs(new_tensor, +sizes, +strides, +dtype, nullptr));
  if (PyList_Append(tensors, tensor) != 0) throw PythonError();
  return with_data_of(tensor, array);
}

Call tensor_call(PyObject* const* args, Py_ssize_t count, Py_ssize_t expected) {
  if (count != expected || !dtype_codes) throw std::runtime_error("run_torch: called wrongly");
  return call_of(args, array_of);
}

Status run_without_gil(const Backend& backend, const Call& call, const Host& host) {
  PyThreadState* thread = PyEval_SaveThread();
  const Status status = backend.run(call, host);
  PyEval_RestoreThread(thread);
  return status;
}

}  // namespace

PyObject* attach_torch(PyObject*, PyObject* args) {
  const char* library_path;
  PyObject *codes, *dtypes, *allocator;
  if (!PyArg_ParseTuple(args, "sO!OO", &library_path, &PyDict_Type, &codes, &dtypes, &allocator)) {
    return nullptr;
  }
  return python_result(status_of([&] {
    pool.attach(library_path);
    const auto name = [](const char* text) {
      return Owned(PyUnicode_InternFromString(text)).release();
    };
    data_ptr_name = name("data_ptr");
    dtype_name = name("dtype");
    shape_name = name("shape");
    is_cpu_name = name("is_cpu");
    contiguous_name = name("contiguous");
    dtypes_by_name = Py_NewRef(dtypes);
    new_tensor = Py_NewRef(allocator);
    dtype_codes = Py_NewRef(codes);
  }));
}

PyObject* launch_torch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  PyObject* results = nullptr;
  Status ran;
  const Status decoded = status_of([&] {
    if (count != 4 || !dtype_codes) throw std::runtime_error("launch_torch: called wrongly");
    const Owned inputs(PySequence_List(args[1])), specs(PySequence_Tuple(args[2]));
    Call call{text_of(args[0]), 0, {}, {}, params_of(args[3])};
    call.inputs.reserve(PyList_Size(inputs));
    for (Py_ssize_t i = 0; i < PyList_Size(inputs); ++i) {
      PyObject* operand = PyList_GetItem(inputs, i);
      if (Owned(PyObject_GetAttr(operand, is_cpu_name)) != Py_True) return;
      PyList_SetItem(inputs, i, Owned(call_method(operand, contiguous_name)).release());
      call.inputs.push_back(array_of(PyList_GetItem(inputs, i)));
    }
    Owned outputs(PyList_New(0));
    for (Py_ssize_t i = 0; i < PyTuple_Size(specs); ++i) {
      call.outputs.push_back(new_result(PyTuple_GetItem(specs, i), outputs));
    }
    ran = run_without_gil(*cpu_backend, call, {&pool, poison_outputs});
    if (ran.ok()) results = outputs.release();
  });
  return results ? results : python_result(decoded.ok() ? ran : decoded);
}

PyObject* run_torch(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Status ran;
  const Status decoded = status_of([&] {
    ran = run_without_gil(*cpu_backend, tensor_call(args, count, 5), {&pool, poison_outputs});
  });
  return python_result(decoded.ok() ? ran : decoded);
}

PyObject* run_torch_cuda(PyObject*, PyObject* const* args, Py_ssize_t count) {
  Status ran;
  const Status decoded = status_of([&] {
    const Call call = tensor_call(args, count, 7);
    const DeviceBackend& backend = cuda_backend();
    Host host{.poison = poison_outputs,
              .stream = PyLong_AsVoidPtr(args[5]),
              .scratch_bytes = backend.scratch_bytes(call),
              .blocking = cuda_blocks};
    // torch's allocator is ordered by the stream, so this may be freed while kernels are queued.
    std::optional<Owned> scratch;
    if (host.scratch_bytes > 0) {
      scratch.emplace(
          PyObject_CallFunction(args[6], "L", static_cast<long long>(host.scratch_bytes)));
      host.scratch = array_of(*scratch).data;
    }
    ran = run_without_gil(backend, call, host);
  });
  return python_result(decoded.ok() ? ran : decoded);
}

}  // namespace jagged
