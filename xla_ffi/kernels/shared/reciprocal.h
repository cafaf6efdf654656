// The operands and arithmetic of `reciprocal`, for every back end.
#pragma once

#include "declared/reciprocal_v1.h"
#include "runtime/batch.h"

namespace jagged {

// (x) -> 1 / x, and 0 for 0.
struct Reciprocal {
  const Array &x, &out;

  Reciprocal(const Array& x, const Array& out) : x(x), out(out) {
    expect(x.dtype == out.dtype && x.size() == out.size(), "a result like the operand");
  }

  // Whether a batch is just more elements.
  static bool is_flat(const Batch& batch) {
    const declared::reciprocal_v1 checked(batch.element(0));
    const Array& x = batch.call().inputs[0];
    return x.is_packed() && batch.varying(x) == batch.all() && !batch.has_sums();
  }

  template <class T>
  struct Element {
    Pointer<const T> x;
    Pointer<T> out;

    JO_STEP void operator()(int64_t i) const {
      const Accum<T> value = widen(x[i]);
      out[i] = narrow<T>(value == 0 ? 0 : 1 / value);
    }
  };

  // Calls `body(element)`, and `element(i)` writes one result.
  template <class Body>
  void dispatch(const Body& body) const {
    dispatch_float(x.dtype, [&]<class T>(T) {
      body(Element<T>{pointer_cast<T>(x.pointer()), pointer_cast<T>(out.pointer())});
    });
  }
};

}  // namespace jagged
