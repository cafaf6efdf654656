// Elements of a batch that share their matrices, as one call: a segment has the rows that it has in
// the first element, then those of the second, and so on. For every back end.
#pragma once

#include "kernels/matmul/signatures.h"
#include "runtime/batch.h"

namespace jagged {

// Where the elements that are merged begin in an array, in its own elements.
struct MergedSteps {
  Steps apart, merged;

  // Elements are merged along `axes`. Along the others they are in different groups.
  MergedSteps(Batch::Axes axes, const Steps& whole)
      : apart(whole.only(~axes)), merged(whole.only(axes)) {}
};

// One group's offsets, and the steps that find a place for each of its rows.
struct Merging {
  Index first;  // The first element's offsets.
  Steps steps;
  int64_t elements, rows;
  Pointer<const bool> is_bad;  // For each element, or null. One with bad offsets has no rows.
  Index offsets;               // [S + 1], for the merged call.
  Index starts;  // [elements, S + 1]: where each element's segments begin within the merged.
  Index places;  // [elements, rows]: each row's number in the merged call, or -1.

  JO_STEP Index offsets_of(int64_t element) const {
    return {follow<char>(first.data) + (steps.at(element) << (first.wide ? 3 : 2)), first.size,
            first.wide};
  }

  // First, for each of the S + 1 offsets.
  JO_STEP void merge_offset(int64_t s) const {
    int64_t before = 0, length = 0;
    for (int64_t element = 0; element < elements; ++element) {
      if (is_bad && is_bad[element]) continue;
      const Index own = offsets_of(element);
      before += own[s] - own[0];
      starts.set(element * first.size + s, length);
      if (s + 1 < first.size) length += own[s + 1] - own[s];
    }
    offsets.set(s, before);
  }

  // Then, for each row of each element.
  JO_STEP void place_row(int64_t i) const {
    const int64_t element = i / rows, row = i - element * rows;
    const Index own = offsets_of(element);
    const int64_t s = is_bad && is_bad[element] ? -1 : last_start_at_or_before(own, row);
    const bool is_used = is_within(s, first.size - 1);
    places.set(i, is_used ? offsets[s] + starts[element * first.size + s] + row - own[s] : -1);
  }
};

// An operand or result with a row for each row of each element, and its packed, merged form.
struct MergedRows {
  Matrix first, merged;
  Steps steps;

  JO_STEP char* own_row(int64_t i) const {
    const int64_t offset = steps.at(i / first.rows) + i % first.rows * first.stride;
    return first.as<char>() + offset * stored_bytes(first.dtype);
  }
  JO_STEP char* merged_row(int64_t place) const {
    return merged.as<char>() + place * merged.width * stored_bytes(merged.dtype);
  }
};

// A `Merger` runs those steps on a back end:
//   accepts(batch, offsets, the first element's, rows, name)   false leaves the batch to the runner
//   begin_group(), scratch(count, bytes_each)                  memory that lasts for one group
//   place(merging, first element's number, steps to the others')
//   gather(rows, places), scatter(rows, places)                the latter gives slack 0
template <class Merger>
class MergedCall {
 public:
  MergedCall(const Batch& batch, Batch::Axes axes, Merger& merger)
      : batch_(batch), axes_(axes), elements_(batch.count(axes)), merger_(merger) {}

  // Calls `body(group)` for each group, once its rows have their places.
  template <class Body>
  void for_each_group(const Array& array, const Index& first, int64_t rows, const Body& body) {
    const MergedSteps offsets(axes_, batch_.offsets(array));
    const MergedSteps numbers(axes_, batch_.numbers(batch_.all()));
    for (int64_t group = 0; group < batch_.count(batch_.all() & ~axes_); ++group) {
      merger_.begin_group();
      Index own = first;
      own.data = pointer_cast<void>(own.data, offsets.apart.at(group) * bytes_of(array.dtype));
      merging_ = {own,
                  offsets.merged,
                  elements_,
                  rows,
                  nullptr,
                  index(first.size, rows),
                  index(elements_ * first.size, rows),
                  index(elements_ * rows, rows)};
      merger_.place(merging_, numbers.apart.at(group), numbers.merged);
      body(group);
    }
  }

  const Index& offsets() const { return merging_.offsets; }

  MergedRows rows_of(const Array& array, Matrix first, int64_t group) const {
    const MergedSteps steps(axes_, batch_.offsets(array));
    first.data = pointer_cast<void>(first.data, steps.apart.at(group) * bytes_of(first.dtype));
    const auto room =
        merger_.scratch(elements_ * first.rows, greater<int64_t>(first.row_bytes(), 1));
    return {first, {room, elements_ * first.rows, first.width, first.dtype}, steps.merged};
  }

  Matrix gather(const Array& array, const Matrix& first, int64_t group) const {
    const MergedRows rows = rows_of(array, first, group);
    merger_.gather(rows, merging_.places);
    return rows.merged;
  }

  void scatter(const MergedRows& rows) const { merger_.scatter(rows, merging_.places); }

 private:
  Index index(int64_t count, int64_t rows) const {
    const bool wide = elements_ * rows > INT32_MAX;
    return {merger_.scratch(count, wide ? 8 : 4), count, wide};
  }

  const Batch& batch_;
  const Batch::Axes axes_;
  const int64_t elements_;
  Merger& merger_;
  Merging merging_{};
};

// Whether the batch's rows and offsets can be counted, and its numbers are floats.
inline bool can_merge(const Batch& batch, const Matrix& rows, const Index& offsets) {
  const DType dtype = rows.dtype;
  return dtype >= DType::kFloat16 && dtype <= DType::kFloat64 && rows.rows > 0 && rows.width > 0 &&
         batch.size() < (int64_t{1} << 48) / (rows.rows + offsets.size);
}

// The gradient of weights that a batch shares: each matrix is summed in one go.
template <class Merger, class Run>
bool sum_merged(const Batch& batch, Merger&& merger, const Run& run) {
  if (!batch.has_sums()) return false;
  const Call element = batch.element(0);
  const JaggedOuter first(element);
  const std::vector<Array>& inputs = batch.call().inputs;
  const Array& out = batch.call().outputs[0];
  if (!can_merge(batch, first.x, first.offsets) || out.size() == 0 ||
      !merger.accepts(batch, inputs[2], first.offsets, first.x.rows, first.name)) {
    return false;
  }
  MergedCall merged(batch, batch.all() & ~batch.varying(out), merger);
  merged.for_each_group(inputs[2], first.offsets, first.x.rows, [&](int64_t group) {
    JaggedOuter args = first;
    args.x = merged.gather(inputs[0], first.x, group);
    args.y = merged.gather(inputs[1], first.y, group);
    args.offsets = merged.offsets();
    args.out.data = pointer_cast<void>(first.out.data, group * element.outputs[0].bytes());
    run(args);
  });
  return true;
}

// Short segments with weights that a batch shares: each matrix is read once.
template <class Merger, class Run>
bool multiply_merged(const Batch& batch, Merger&& merger, const Run& run) {
  constexpr int64_t kFewestElements = 8, kLongEnough = 16;
  if (batch.has_sums() || batch.size() < kFewestElements) return false;
  const Call element = batch.element(0);
  const JaggedMatmul first(element);
  const std::vector<Array>& inputs = batch.call().inputs;
  if (batch.varying(inputs[2]) != 0 || (inputs.size() > 3 && batch.varying(inputs[3]) != 0) ||
      first.out.rows / kLongEnough >= first.weights.count || first.out.width == 0 ||
      !can_merge(batch, first.values, first.offsets) ||
      !merger.accepts(batch, inputs[1], first.offsets, first.out.rows, first.name)) {
    return false;
  }
  MergedCall merged(batch, batch.all(), merger);
  merged.for_each_group(inputs[1], first.offsets, first.out.rows, [&](int64_t group) {
    const MergedRows out = merged.rows_of(batch.call().outputs[0], first.out, group);
    JaggedMatmul args = first;
    args.values = merged.gather(inputs[0], first.values, group);
    args.offsets = merged.offsets();
    args.out = out.merged;
    run(args);
    merged.scatter(out);
  });
  return true;
}

}  // namespace jagged
