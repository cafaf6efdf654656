// What `Runner` runs on. See runner.h.
#pragma once

#include "runtime/cuda/kernel.cuh"
#include "runtime/runner.h"

namespace jagged::cuda {

template <class Step>
struct EachItem {
  Step step;
  int64_t items;

  JO_DEVICE void operator()(int64_t i) const { step(step.at(i / items), i % items); }
};

template <class W>
struct RepeatNumber {
  Pointer<const W> number;
  Pointer<W> out;

  JO_DEVICE void operator()(int64_t i) const { out[i] = *number; }
};

class Machine {
 public:
  using Context = Stream;
  static constexpr int64_t kMostScratchBytes = 256 << 20, kMostKeptTerms = kMostScratchBytes;

  struct Report {
    Faults faults;
    bool names_elements = false;

    JO_DEVICE void operator()(int64_t element, const Fault& fault) const {
      Faults own = faults;
      if (names_elements) own.batch_element = element;
      own.record(fault, names_elements ? element : 0);
    }
  };

  explicit Machine(Stream& stream) : stream_(stream) {}

  Stream& context() const { return stream_; }
  Report report(std::string_view name, bool names_elements) const {
    return {stream_.faults(name), names_elements};
  }

  Pointer<void> scratch(int64_t count, int64_t bytes_each) {
    return stream_.reserve(count, bytes_each);
  }

  template <class Step>
  void for_each(int64_t elements, int64_t items, const Step& step) const {
    cuda::for_each(stream_, elements * items, EachItem<Step>{step, items});
  }

  void clear(Pointer<void> data, int64_t bytes) const { stream_.set_bytes(data, 0, bytes); }

  void fill(const Matrix& matrix, Pointer<char> number) const {
    const int64_t bytes = bytes_of(matrix.dtype);
    dispatch_word(bytes, [&]<class W>(W) {
      const RepeatNumber<W> repeat{pointer_cast<W>(number), matrix.pointer<W>()};
      cuda::for_each(stream_, matrix.rows * matrix.width, repeat);
    });
  }

  static bool is_worth_joining(int64_t elements, int64_t, int64_t bytes) {
    return is_worth_rearranging(elements, bytes);
  }

  bool has_no_slack(const Batch&, const steps::Batched<Report>&) const { return false; }

  template <class Body>
  void in_turn(const Batch& batch, const Body& body) {
    run_in_groups({batch, 0, 0}, {1, 1}, body);
  }

  // As many elements at once as a grid's two axes and the scratch space allow.
  template <class Body>
  void side_by_side(const Batch& batch, const Body& body) {
    const Plane plane = Plane::largest(batch);
    const auto scratch_for = [&](Across counts) {
      Stream dry;
      Machine(dry).run_group(plane, 0, counts, 0, body);
      return dry.scratch_needed();
    };
    const auto z = lesser(batch.count(plane.z), Elements::kMost);
    const auto y = lesser(batch.count(plane.y), Elements::kMost / z);
    Across most{static_cast<uint32_t>(y), static_cast<uint32_t>(z)};
    while (most != Across{1, 1} && scratch_for(most) > kMostScratchBytes) {
      uint32_t& count = most.y > 1 ? most.y : most.z;
      count -= count / 2;
    }
    run_in_groups(plane, most, body);
  }

 private:
  // The batch axes that lie along a grid's y and z. Two are needed if an operand is shared along
  // only some, as ids are in a `vmap` of a `dim` other than 0. Any others become a loop.
  struct Plane {
    const Batch& batch;
    Batch::Axes y, z;

    static Plane largest(const Batch& batch) {
      Batch::Axes near = batch.all();
      for (const auto* arrays : {&batch.call().inputs, &batch.call().outputs}) {
        for (const Array& array : *arrays) {
          const Steps offsets = batch.offsets(array);
          for (int axis = 0; axis < offsets.rank; ++axis) {
            if (offsets.steps[axis] > UINT32_MAX / bytes_of(array.dtype)) near &= ~(1u << axis);
          }
        }
      }
      const Batch::Axes first = batch.even_axes(near), second = batch.even_axes(near & ~first);
      return {batch, lesser(first, second), greater(first, second)};
    }
  };

  // Groups follow each other on the stream, so they share the scratch space.
  template <class Body>
  void run_in_groups(const Plane& plane, Across most, const Body& body) {
    const Batch& batch = plane.batch;
    const Steps numbers = batch.numbers(batch.all()), others = numbers.only(~(plane.y | plane.z));
    const int64_t mark = stream_.scratch_mark();
    const int64_t ys = batch.count(plane.y), zs = batch.count(plane.z);
    for (int64_t other = 0; other < batch.size() / (ys * zs); ++other) {
      for (int64_t y = 0; y < ys; y += most.y) {
        for (int64_t z = 0; z < zs; z += most.z) {
          const int64_t first =
              others.at(other) + numbers.only(plane.y).at(y) + numbers.only(plane.z).at(z);
          const Across counts{static_cast<uint32_t>(lesser<int64_t>(most.y, ys - y)),
                              static_cast<uint32_t>(lesser<int64_t>(most.z, zs - z))};
          run_group(plane, first, counts, mark, body);
        }
      }
    }
    stream_.end_elements();
  }

  // For `counts` elements from number `first` on.
  template <class Body>
  void run_group(const Plane& plane, int64_t first, Across counts, int64_t mark, const Body& body) {
    const Batch& batch = plane.batch;
    const auto along_y = [&](const Steps& own) { return own.only(plane.y).at(counts.y > 1); };
    const auto along_z = [&](const Steps& own) { return own.only(plane.z).at(counts.z > 1); };
    const auto spread = [&](const std::vector<Array>& wholes, std::vector<Array>& own) {
      for (size_t i = 0; i < own.size(); ++i) {
        const Steps offsets = batch.offsets(wholes[i]);
        own[i].element_steps = {static_cast<uint32_t>(along_y(offsets) * bytes_of(own[i].dtype)),
                                static_cast<uint32_t>(along_z(offsets) * bytes_of(own[i].dtype))};
      }
    };
    Call element = batch.element(first);
    spread(batch.call().inputs, element.inputs);
    spread(batch.call().outputs, element.outputs);
    const Steps numbers = batch.numbers(batch.all());
    const Elements named{counts, first, along_y(numbers), along_z(numbers)};
    stream_.begin_elements(batch.names_elements() ? named : Elements{counts}, mark);
    body(*this, element, first);
  }

  Stream& stream_;
};

}  // namespace jagged::cuda
