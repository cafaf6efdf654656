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
PyObject *dtype_codes, *data_ptr_name, *dtype_name, *shape_name;

Array array_of(PyObject* tensor) {
  PyObject* code = PyDict_GetItem(dtype_codes, Owned(PyObject_GetAttr(tensor, dtype_name)));
  if (!code) throw InvalidArgument("jagged-ops: a tensor has an unsupported dtype");
  Array array = array_like(code, Owned(PyObject_GetAttr(tensor, shape_name)));
  array.data = PyLong_AsVoidPtr(Owned(PyObject_CallMethodObjArgs(tensor, data_ptr_name, nullptr)));
  if (!array.data && array.bytes() > 0) throw InvalidArgument("jagged-ops: a tensor has no data");
  return array;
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
