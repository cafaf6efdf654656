// A call's batch axes. Along an axis of extent 1, an operand is shared and a result is summed.
#pragma once

#include "runtime/call.h"

namespace jagged {

// A sum over an element's place along each batch axis, times a step for that axis.
struct Steps {
  int rank = 0;
  int64_t extents[kMaxRank] = {}, steps[kMaxRank] = {};

  JO_SHARED int64_t at(int64_t element) const {
    int64_t total = 0;
    for (int axis = rank - 1; axis > 0; --axis) {
      total += element % extents[axis] * steps[axis];
      element /= extents[axis];
    }
    return total + element * steps[0];
  }

  // The same, for elements that are counted along the axes with a bit in `axes` alone.
  Steps only(unsigned axes) const {
    Steps own = *this;
    for (int axis = 0; axis < rank; ++axis) {
      if (!(axes >> axis & 1)) own.extents[axis] = 1;
    }
    return own;
  }
};

class Batch {
 public:
  // A bit for each batch axis.
  using Axes = unsigned;

  // Checks that the batch axes broadcast.
  explicit Batch(const Call& call);

  const Call& call() const { return call_; }
  int64_t size() const { return count(all()); }
  // The axes that have more than one element, and those of them along which an array changes.
  Axes all() const { return all_; }
  Axes varying(const Array& array) const;
  int64_t count(Axes axes) const;

  bool is_summed(const Array& output) const;
  bool has_sums() const;
  // Whether a fault should say where in the batch it is: not if the batch shares all indices.
  bool names_elements() const;

  // For an element of the batch: where it begins in an array, in elements of that, and its number
  // among the elements that differ along `axes`.
  Steps offsets(const Array& array) const;
  Steps numbers(Axes axes) const;

  // Of some axes, the neighbours with the most elements that lie evenly spaced in every array.
  Axes even_axes(Axes among) const;

  // The call for one element. `move` makes it the call for another, without allocating.
  Call element(int64_t number) const;
  void move(Call& element, int64_t number) const;

 private:
  const Call& call_;
  int64_t extents_[kMaxRank];
  Axes all_ = 0;
};

}  // namespace jagged
