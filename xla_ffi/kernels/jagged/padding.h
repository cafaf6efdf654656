// The signature of the kernels that pad and unpad.
#pragma once

#include "kernels/jagged/bounds.h"

namespace jagged {

// pad_rows:   (values [N, D], offsets [S + 1], maps) -> padded [P, L, D]
// unpad_rows: (padded [P, L, D], offsets [S + 1], maps) -> values [N, D]
// Each of the P slots holds the head of a segment at its left, or with `right` the tail at its
// right. Rows of the result that come from nowhere get `fill`. Slot `s` holds segment `s`, unless
// two maps follow: each slot's segment [P] and each segment's slot [S], with -1 for none.
struct Padding {
  Matrix values, padded;  // The latter as [P * L, D].
  int64_t slots, length;
  Bounds bounds;
  bool right, is_mapped;
  Index segment_of_slot, slot_of_segment;
  Fill fill;

  static Padding to_padded(const Call& call) { return {call, call.input(0), call.output(0)}; }
  static Padding to_jagged(const Call& call) { return {call, call.output(0), call.input(0)}; }

  // The rows of `values` that a slot holds.
  JO_SHARED Range held_by(int64_t slot) const {
    const int64_t number = is_mapped ? segment_of_slot[slot] : slot;
    if (!is_within(number, bounds.segments())) return {};
    const Range whole = bounds.segment(number);
    const int64_t kept = lesser(whole.length, length);
    return {right ? whole.start + whole.length - kept : whole.start, kept};
  }

  // The rows of `padded` that hold a segment of `rows` rows.
  JO_SHARED Range holding(int64_t segment, int64_t rows) const {
    const int64_t slot = is_mapped ? slot_of_segment[segment] : segment;
    if (!is_within(slot, slots)) return {};
    const int64_t kept = lesser(rows, length);
    return {right ? (slot + 1) * length - kept : slot * length, kept};
  }

 private:
  Padding(const Call& call, const Array& jagged, const Array& dense)
      : values(jagged.matrix()),
        padded{dense.data, dense.shape[0] * dense.shape[1], dense.shape[2], dense.dtype},
        slots(dense.shape[0]),
        length(dense.shape[1]),
        bounds(Bounds::read(call, 1, values.rows)),
        right(call.flag("right")),
        is_mapped(call.inputs.size() > 2),
        fill(call.fill("fill", values.dtype)) {
    expect(dense.rank == 3 && padded.has_rows_like(values), "rows of one width and dtype");
    if (is_mapped) {
      segment_of_slot = call.input(2).index();
      slot_of_segment = call.input(3).index();
    }
    expect(is_mapped ? segment_of_slot.size == slots && slot_of_segment.size == bounds.segments()
                     : slots == bounds.segments(),
           "a slot for each segment");
  }
};

}  // namespace jagged
