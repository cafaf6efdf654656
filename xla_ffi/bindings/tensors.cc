// Reads torch tensors as arrays, copies those that a kernel cannot read in place, allocates results
// and scratch space, and runs the back end without the GIL. See tensors.h.
#include "bindings/tensors.h"

#include <algorithm>
#include <tuple>

#include "bindings/backends.h"
#include "bindings/overlap.h"
#include "bindings/torch_pool.h"

namespace jagged {
namespace {

TorchPool pool;
PyObject *dtype_codes, *byte_dtype, *empty_cpu;
PyObject *empty_cuda, *select_device, *restore_device, *current_stream;
const dlpack::Exchange* exchange;
int cuda_device_type;
const Name kDtype("dtype"), kCopy("copy_"), kImplementation("_cdata");

void* implementation_of(PyObject* tensor) {
  void* address = PyLong_AsVoidPtr(kImplementation.of(tensor));
  if (!address) throw PythonError();
  return address;
}

dlpack::View view_of(PyObject* tensor) {
  dlpack::View view;
  if (exchange->view_of(tensor, &view) != 0) throw PythonError();
  view.data += view.byte_offset;
  return view;
}

// DLPack does not tell how large a tensor's storage is.
void check_storage(void* tensor, const Array& array) {
  const int64_t bytes = spanned_bytes(array);
  if (bytes == 0) return;
  int64_t offset = 0, stored = 0;
  torch_functions.storage_offset(&tensor, &offset);
  torch_functions.storage_bytes(&tensor, &stored);
  offset *= bytes_of(array.dtype);
  // A tensor keeps its shape when its storage is resized, which is how FSDP frees parameters.
  if (stored < offset + bytes) {
    throw InvalidArgument("jagged-ops: a tensor's storage was freed or shrunk");
  }
  // If the storage has a null address, a view's address is just its offset.
  if (reinterpret_cast<intptr_t>(array.data) == offset) {
    throw InvalidArgument("jagged-ops: a tensor has no data");
  }
}

Owned tuple_of(const int64_t* numbers, int count) {
  Owned tuple(PyTuple_New(count));
  for (int i = 0; i < count; ++i) {
    PyTuple_SetItem(tuple, i, Owned(PyLong_FromLongLong(numbers[i])).release());
  }
  return tuple;
}

// Allocates a tensor with the shape and strides of `array`, and points `array` at it.
Owned new_tensor(PyObject* empty, PyObject* dtype, Array& array) {
  Owned tensor(PyObject_CallFunctionObjArgs(empty, +tuple_of(array.shape, array.rank),
                                            +tuple_of(array.strides, array.rank), dtype, nullptr));
  array.data = view_of(tensor).data;
  return tensor;
}

void run_without_gil(const Backend& backend, const Call& call, const Host& host, Status& status) {
  PyThreadState* thread = PyEval_SaveThread();
  status = backend.run(call, host);
  PyEval_RestoreThread(thread);
}

}  // namespace

void attach_tensors(const char* library_path, PyObject* capsule, PyObject* dtypes,
                    PyObject* empty_on_cpu) {
  exchange = static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
  if (!exchange) throw PythonError();
  if (exchange->major_version != 1) throw std::runtime_error("jagged-ops needs DLPack 1.x");
  torch_functions.attach(library_path);
  dtype_codes = Py_NewRef(dtypes);
  empty_cpu = Py_NewRef(empty_on_cpu);
  PyObject *dtype, *code;
  for (Py_ssize_t cursor = 0; PyDict_Next(dtypes, &cursor, &dtype, &code);) {
    if (dtype_of(dtype) == DType::kUint8) byte_dtype = dtype;
  }
}

void attach_cuda(int device_type, PyObject* hooks) {
  if (!PyArg_UnpackTuple(Py_NewRef(hooks), "hooks", 4, 4, &empty_cuda, &select_device,
                         &restore_device, &current_stream)) {
    throw PythonError();
  }
  cuda_device_type = device_type;
}

DType dtype_of(PyObject* dtype) {
  PyObject* code = PyDict_GetItem(dtype_codes, dtype);
  if (!code) throw InvalidArgument("jagged-ops: a tensor has an unsupported dtype");
  return static_cast<DType>(integer_of(code));
}

static Tensor read_tensor(PyObject* object, void* implementation) {
  Tensor tensor;
  Array& array = tensor.array;
  // torch's number for a dtype is far cheaper to read than its object, so each is looked up once.
  static std::pair<PyObject*, DType> dtypes[UINT8_MAX + 1];
  int32_t number = 0;
  torch_functions.scalar_type(&implementation, &number);
  auto& known = dtypes[static_cast<uint8_t>(number)];
  if (!known.first) known = {kDtype.of(object), dtype_of(kDtype.of(object))};
  std::tie(tensor.dtype, array.dtype) = known;
  const dlpack::View view = view_of(object);
  tensor.device = view.device;
  if (view.device.type != Device::kCpu && view.device.type != cuda_device_type) {
    throw InvalidArgument("jagged-ops: a tensor is neither on the CPU nor on a CUDA device");
  }
  if (view.rank > kMaxRank) throw InvalidArgument("jagged-ops: too many batch axes");
  array.data = view.data, array.rank = view.rank;
  std::copy_n(view.shape, view.rank, array.shape);
  std::copy_n(view.strides, view.rank, array.strides);
  array.set_strides(false);
  check_storage(implementation, array);
  return tensor;
}

Tensor tensor_of(PyObject* object) { return read_tensor(object, implementation_of(object)); }

std::optional<Tensor> tensor_on_cpu_or_cuda(PyObject* object) {
  void* implementation = implementation_of(object);
  int32_t type = -1;
  torch_functions.device_type(&implementation, &type);
  if (type != TorchFunctions::kCpu && type != TorchFunctions::kCuda) return {};
  return read_tensor(object, implementation);
}

Launch::Launch(Call& call, Device device, size_t operands)
    : call_(call), device_(device), on_cuda_(device.type == cuda_device_type) {
  if (on_cuda_)
    device_before_ = Owned(PyObject_CallFunction(select_device, "i", device.number)).release();
  inputs_.reserve(operands);
  call.inputs.reserve(operands);
}

Launch::~Launch() {
  if (!device_before_) return;
  PyObject *type, *error, *trace;
  PyErr_Fetch(&type, &error, &trace);
  Py_XDECREF(PyObject_CallFunctionObjArgs(restore_device, device_before_, nullptr));
  Py_DECREF(device_before_);
  PyErr_Restore(type, error, trace);
}

bool Launch::add_input(PyObject* object, const Tensor& tensor, Layout layout, bool in_place) {
  call_.inputs.push_back(tensor.array);
  inputs_.push_back({object, layout, in_place});
  return tensor.device == device_;
}

PyObject* Launch::add_result(PyObject* dtype, std::span<const int64_t> shape) {
  int64_t size = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(size, max<int64_t>(extent, 1), &size)) {
      throw UnmetExpectation("jagged-ops: a result's size is negative, or overflows");
    }
  }
  Array& array = call_.outputs.emplace_back(Array::packed(nullptr, dtype_of(dtype), shape));
  // torch treats an extent of 0 as 1 when it computes contiguous strides.
  Array strided = array;
  for (int axis = array.rank - 1; axis > 0 && array.size() == 0; --axis) {
    strided.strides[axis - 1] = strided.strides[axis] * max<int64_t>(array.shape[axis], 1);
  }
  Owned tensor = new_tensor(on_cuda_ ? empty_cuda : empty_cpu, dtype, strided);
  array.data = strided.data;
  return tensor.release();
}

bool Launch::is_read_in_place(const Array& array, Layout layout) const {
  if (!has_layout(array, call_.batch_rank, layout)) return false;
  const bool is_usual = has_layout(array, call_.batch_rank, Layout::kRows);
  const bool is_aligned = !on_cuda_ || has_aligned_lines(array, layout);
  if (layout != Layout::kTable || (is_usual && is_aligned)) return is_aligned;
  // Copying a strided vector would read it just as slowly as the kernel does.
  if (array.rank == call_.batch_rank + 1) return true;
  // The CUDA kernels for stacks of matrices need vectorised loads.
  if (on_cuda_ && array.rank > call_.batch_rank + 2) return false;
  // A table with other strides or alignment is read one number at a time, which beats copying it
  // only if few of its rows are read. The first vector operand holds the ids. Later ones are no
  // guide, as prepared ids include vectors with an entry for each row of the table.
  const auto first = std::ranges::find(call_.inputs, call_.batch_rank + 1, &Array::rank);
  int64_t ids = first == call_.inputs.end() ? 0 : first->size();
  for (const Array& output : call_.outputs) ids = max(ids, output.shape[call_.batch_rank]);
  return array.shape[call_.batch_rank] > 2 * ids;
}

void Launch::find_overlaps() {
  if (std::ranges::none_of(inputs_, &Input::in_place)) return;
  const auto refuse = [&] {
    throw InvalidArgument(std::string(call_.kernel) +
                          ": expected each tensor that is updated to have its own memory, but one "
                          "is expanded, is given twice, or overlaps another. Nothing was changed");
  };
  // With the arrays sorted by address, each can only overlap later ones that start before its end.
  std::vector<std::pair<uintptr_t, size_t>> starts;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    starts.emplace_back(reinterpret_cast<uintptr_t>(call_.inputs[i].data), i);
  }
  std::ranges::sort(starts);
  for (auto first = starts.begin(); first != starts.end(); ++first) {
    const Array& array = call_.inputs[first->second];
    Input& one = inputs_[first->second];
    if (one.in_place && overlaps_itself(array)) refuse();
    const uintptr_t end = first->first + spanned_bytes(array);
    for (auto next = first + 1; next != starts.end() && next->first < end; ++next) {
      Input& other = inputs_[next->second];
      if (!(one.in_place || other.in_place) || !overlap(array, call_.inputs[next->second]))
        continue;
      if (one.in_place && other.in_place) refuse();
      (one.in_place ? other : one).is_overwritten = true;
    }
  }
}

void Launch::copy_where_needed() {
  find_overlaps();
  for (size_t i = 0; i < inputs_.size(); ++i) {
    Array& array = call_.inputs[i];
    const bool is_readable =
        array.rank <= call_.batch_rank || is_read_in_place(array, inputs_[i].layout);
    if (is_readable && !inputs_[i].is_overwritten) continue;
    if (inputs_[i].in_place) {
      throw UnmetExpectation(std::string(call_.kernel) +
                             ": expected to update a contiguous tensor");
    }
    array.set_strides(true);
    PyObject* object = inputs_[i].object;
    const Owned& copy = copies_.emplace_back(
        new_tensor(on_cuda_ ? empty_cuda : empty_cpu, kDtype.of(object), array));
    static const Name detach("detach");
    kCopy.call_on(copy, +detach.call_on(object));
  }
}

void Launch::run_on_stream(Status& status) {
  const DeviceBackend& backend = cuda_backend();
  Host host{
      .poison = poison_outputs,
      .stream = PyLong_AsVoidPtr(Owned(PyObject_CallFunction(current_stream, "i", device_.number))),
      .scratch_bytes = backend.scratch_bytes(call_),
      .blocking = cuda_blocks};
  if (host.scratch_bytes > 0) {
    // torch's allocator is stream-ordered, so this may be freed while kernels are queued.
    Array scratch = Array::packed(nullptr, DType::kUint8, {&host.scratch_bytes, 1});
    copies_.push_back(new_tensor(empty_cuda, byte_dtype, scratch));
    host.scratch = scratch.data;
  }
  run_without_gil(backend, call_, host, status);
}

Status Launch::run() {
  copy_where_needed();
  Status status;
  on_cuda_ ? run_on_stream(status)
           : run_without_gil(*cpu_backend, call_, {&pool, poison_outputs}, status);
  return status;
}

}  // namespace jagged
