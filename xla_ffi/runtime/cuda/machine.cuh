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

template <class W>
struct CopyStrided {
  Pointer<const W> from;
  Steps places;
  Pointer<W> to;

  JO_DEVICE void operator()(int64_t i) const { to[i] = from[places.at(i)]; }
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
    run_in_groups(batch, 0, 1, body);
  }

  // As many elements at once as lie evenly spaced, and as the scratch space allows.
  template <class Body>
  void side_by_side(const Batch& given, const Body& body) {
    const Call call = evened(given);
    const Batch batch(call);
    const Batch::Axes axes = batch.even_axes();
    const auto scratch_for = [&](int64_t count) {
      Stream dry;
      Machine(dry).run_group(batch, axes, 0, count, 0, body);
      return dry.scratch_needed();
    };
    int64_t most = lesser(batch.count(axes), Elements::kMost);
    while (most > 1 && scratch_for(most) > kMostScratchBytes) most = ceil_div(most, 2);
    run_in_groups(batch, axes, most, body);
  }

 private:
  // An operand that is shared along only some axes, as ids are in a `vmap` of a `dim` other than 0,
  // is not evenly spaced. It is copied for each element, if that costs less than the launches
  // would. An operand that is updated is never shared.
  Call evened(const Batch& batch) {
    constexpr int64_t kBytesWorthALaunch = 4 << 20;
    const Call& given = batch.call();
    const int64_t lines = batch.size() / batch.count(batch.even_axes());
    if (lines == 1) return given;
    const int64_t most_bytes =
        lesser(lines, kMostScratchBytes / kBytesWorthALaunch) * kBytesWorthALaunch;
    const Call element = batch.element(0);
    Call call = given;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      Array& copy = call.inputs[i];
      const Batch::Axes varying = batch.varying(copy);
      if (varying == 0 || varying == batch.all() || copy.size() == 0) continue;
      if (element.inputs[i].bytes() > most_bytes / batch.size()) return given;
      for (int axis = 0; axis < call.batch_rank; ++axis) copy.shape[axis] = batch.count(1u << axis);
      copy.set_strides(true);
      copy.data = nullptr;
    }
    if (Batch(call).even_axes() != batch.all()) return given;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      if (call.inputs[i].data != given.inputs[i].data)
        expand(batch, given.inputs[i], call.inputs[i]);
    }
    return call;
  }

  void expand(const Batch& batch, const Array& from, Array& to) {
    Steps places = batch.offsets(from);
    for (; places.rank < from.rank; ++places.rank) {
      places.extents[places.rank] = from.shape[places.rank];
      places.steps[places.rank] = from.strides[places.rank];
    }
    to.point_to(scratch(to.size(), bytes_of(to.dtype)));
    dispatch_word(bytes_of(to.dtype), [&]<class W>(W) {
      const CopyStrided<W> copy{pointer_cast<W>(from.pointer()), places,
                                pointer_cast<W>(to.pointer())};
      cuda::for_each(stream_, to.size(), copy);
    });
  }

  // Groups follow each other on the stream, so they share the scratch space.
  template <class Body>
  void run_in_groups(const Batch& batch, Batch::Axes axes, int64_t most, const Body& body) {
    const Steps numbers = batch.numbers(batch.all());
    const Steps lines = numbers.only(~axes), along = numbers.only(axes);
    const int64_t mark = stream_.scratch_mark(), length = batch.count(axes);
    for (int64_t line = 0; line < batch.size() / length; ++line) {
      for (int64_t done = 0; done < length; done += most) {
        run_group(batch, axes, lines.at(line) + along.at(done), lesser(most, length - done), mark,
                  body);
      }
    }
    stream_.end_elements();
  }

  // For `count` elements from number `first` on, along `axes`.
  template <class Body>
  void run_group(const Batch& batch, Batch::Axes axes, int64_t first, int64_t count, int64_t mark,
                 const Body& body) {
    const auto step = [&](const Steps& steps) { return count > 1 ? steps.only(axes).at(1) : 0; };
    const auto spread = [&](const std::vector<Array>& wholes, std::vector<Array>& own) {
      for (size_t i = 0; i < own.size(); ++i) {
        own[i].element_step = step(batch.offsets(wholes[i])) * bytes_of(own[i].dtype);
      }
    };
    Call element = batch.element(first);
    spread(batch.call().inputs, element.inputs);
    spread(batch.call().outputs, element.outputs);
    const Elements named{count, first, step(batch.numbers(batch.all()))};
    stream_.begin_elements(batch.names_elements() ? named : Elements{count}, mark);
    body(*this, element, first);
  }

  Stream& stream_;
};

}  // namespace jagged::cuda
