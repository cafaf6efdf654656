// What an op does for one kind of arguments, as _shortcuts.py has recorded it.
#pragma once

#include <optional>
#include <span>

#include "bindings/tensors.h"

namespace jagged {

// An argument of a call, or a result of one of its kernels.
struct Value {
  PyObject* object = nullptr;
  Tensor tensor;
  int64_t size = 1;  // An int that the recipe leaves open, or a tensor's first extent.
};

class Recipe {
 public:
  // From (guards, steps, outputs, the type that holds those, attach), which it keeps alive. The
  // last two may be None. `attach(values, the arguments' sizes)` records the call for autograd.
  explicit Recipe(Owned description);

  // The op's result, or nothing if these sizes need the op itself. Results are appended to
  // `values`.
  std::optional<Owned> follow(std::vector<Value>& values, int device) const;

 private:
  struct Extent {
    int argument;  // Or -1, for a constant.
    int64_t plus, times;

    int64_t of(std::span<const Value> values) const {
      return plus + (argument < 0 ? 0 : times * values[argument].size);
    }
  };
  using Shape = std::vector<Extent>;

  struct Guard {
    Extent left, right;
    enum { kEqual, kUnequal, kAtLeast } relation;

    bool holds(std::span<const Value> values) const;
  };

  struct Step {
    struct Input {
      int value;
      Layout layout;
      std::optional<Shape> reshaped;
    };
    struct Result {
      PyObject* dtype;
      Shape shape;
    };
    std::string_view kernel;
    std::vector<Input> inputs;
    std::vector<Result> results;
    std::vector<Param> params;  // The last are sizes, one for each of
    std::vector<Extent> sizes;
    int batch_rank;
  };

  struct Output {
    int value;
    Shape shape;
  };

  static Extent extent_of(PyObject* terms);
  static Shape shape_of(PyObject* list);
  static Step step_of(PyObject* tuple);
  static std::span<const int64_t> evaluate(const Shape& shape, std::span<const Value> values,
                                           int64_t* extents);
  bool run(const Step& step, std::vector<Value>& values, std::vector<Owned>& made,
           int device) const;

  void attach(std::span<const Value> values, size_t arguments) const;

  const Owned description_;
  std::vector<Guard> guards_;
  std::vector<Step> steps_;
  std::vector<std::optional<Output>> outputs_;
  PyObject *container_, *attach_;
};

}  // namespace jagged
