// Runs a kernel on torch tensors. Nothing links to torch: tensors are read through DLPack, and
// allocated by a Python function, since a tensor that DLPack makes cannot have its storage resized.
#pragma once

#include <optional>
#include <vector>

#include "bindings/dlpack.h"
#include "bindings/python.h"
#include "runtime/backend.h"
#include "runtime/reader.h"

namespace jagged {

using dlpack::Device;

struct Tensor {
  Array array;
  PyObject* dtype;  // A borrowed reference, as torch keeps its dtypes alive.
  Device device;
};

// `exchange` is DLPack's capsule, `dtypes` maps torch's dtypes to `DType` codes, and
// `empty_on_cpu(sizes, strides, dtype)` allocates.
void attach_tensors(const char* library_path, PyObject* exchange, PyObject* dtypes,
                    PyObject* empty_on_cpu);

// Gives tensors of DLPack's `device_type` to the CUDA back end. `hooks` holds four functions:
// `empty`, one that selects a device and returns the previous one, one that restores that device,
// and one that gives a device's current stream.
void attach_cuda(int device_type, PyObject* hooks);

// Throws for a tensor that is not dense memory on a device with a back end.
Tensor tensor_of(PyObject* object);
// The same, but empty on other devices, such as meta, where torch takes a millisecond to throw.
std::optional<Tensor> tensor_on_cpu_or_cuda(PyObject* object);
DType dtype_of(PyObject* dtype);

// One call of a kernel on tensors, on any device. `call` holds the kernel's name and parameters.
class Launch {
 public:
  Launch(Call& call, Device device, size_t operands);
  ~Launch();
  Launch(const Launch&) = delete;

  // Returns whether the tensor is on the launch's device.
  bool add_input(PyObject* object, const Tensor& tensor, Layout layout, bool in_place = false);
  // Returns a new reference.
  PyObject* add_result(PyObject* dtype, std::span<const int64_t> shape);
  Status run();

 private:
  struct Input {
    PyObject* object;
    Layout layout;
    bool in_place;
    // The kernel only reads it, but it shares memory with an input that is updated.
    bool is_overwritten = false;
  };

  bool is_read_in_place(const Array& array, Layout layout) const;
  // Marks the inputs that an update would overwrite, and refuses updated ones that overlap.
  void find_overlaps();
  void copy_where_needed();
  void run_on_stream(Status& status);

  Call& call_;
  const Device device_;
  const bool on_cuda_;
  PyObject* device_before_ = nullptr;
  std::vector<Input> inputs_;
  std::vector<Owned> copies_;
};

}  // namespace jagged
