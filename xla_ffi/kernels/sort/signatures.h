// The operands, results and parameters of the sorting kernels, checked, for every back end.
#pragma once

#include "kernels/keys.h"

namespace jagged {

inline Matrix column_of(const Array& array) {
  expect(array.rank == 1, "a vector");
  return {array.data, array.shape[0], 1, array.dtype};
}

inline void expect_to_number(const Index& numbers, int64_t rows) {
  expect(rows <= numbers.largest_value(), "int64 indices for this many rows");
}

// (ids [N]) -> (order [N], offsets [S + 1]): a stable sort by id, with slack last.
struct GroupBy {
  Index order, offsets;
  Keys ids;

  explicit GroupBy(const Call& call)
      : order(call.output(0).index()),
        offsets(call.output(1).index()),
        ids(Keys::read(call, 0, order.size, offsets.size - 1)) {
    expect(!ids.is_offsets() && offsets.size > 0, "ids, and at least one offset");
    expect_to_number(order, ids.rows);
    expect_to_number(offsets, ids.rows);
  }
};

// (order [N]) -> [N]: where each number stands in `order`, which messages call `name`.
struct InvertPermutation {
  Index order, out;
  std::string_view name;

  explicit InvertPermutation(const Call& call)
      : order(call.input(0).index()), out(call.output(0).index()), name(call.text("name")) {
    expect(out.size == order.size && out.wide == order.wide, "a result like the operand");
    expect_to_number(out, order.size - 1);
  }
};

// (data [N], keys) -> [N]: rows by segment, then stably by value, and then -1 for each slack row.
struct SegmentArgsort {
  Matrix data;
  Index out;
  Keys keys;
  bool descending;

  explicit SegmentArgsort(const Call& call)
      : data(column_of(call.input(0))),
        out(call.output(0).index()),
        keys(Keys::read(call, 1, data.rows, call.integer("segments"))),
        descending(call.flag("descending")) {
    expect(out.size == data.rows, "a result for each row");
    expect_to_number(out, data.rows - 1);
  }
};

// (data [N], keys) -> (values [S, k], rows [S, k]): each segment's best rows, best first, with
// ties in row order. Short segments end in `fill` and -1.
struct SegmentTopk {
  Matrix data, values;
  Index rows;
  Keys keys;
  bool largest;
  Fill fill;

  explicit SegmentTopk(const Call& call)
      : data(column_of(call.input(0))),
        values(call.output(0).matrix()),
        keys(Keys::read(call, 1, data.rows, values.rows)),
        largest(call.flag("largest")),
        fill(call.fill("fill", data.dtype)) {
    const Matrix numbers = call.output(1).matrix();
    expect(values.dtype == data.dtype && numbers.rows == values.rows && numbers.width == k(),
           "values like the data, and a row for each");
    rows = Array{numbers.data, numbers.dtype, 1, {numbers.rows * k()}}.index();
    expect_to_number(rows, data.rows - 1);
  }

  JO_SHARED int64_t k() const { return values.width; }
};

// (values [N], offsets [S + 1]) -> (values [capacity], offsets [S + 1], inverse [N]): each
// segment's distinct integers in order, and the row among them of each row. Slack gives 0 and -1.
// Messages call the capacity `capacity_name`.
struct JaggedUnique {
  Matrix data;
  Index out, out_offsets, inverse;
  Keys keys;
  std::string_view capacity_name;

  explicit JaggedUnique(const Call& call)
      : data(column_of(call.input(0))),
        out(call.output(0).index()),
        out_offsets(call.output(1).index()),
        inverse(call.output(2).index()),
        keys(Keys::read(call, 1, data.rows, out_offsets.size - 1)),
        capacity_name(call.text("capacity_name")) {
    expect(keys.is_offsets() && out_offsets.size > 0, "at least one offset");
    expect(data.dtype == call.output(0).dtype && inverse.size == data.rows,
           "values like the data, and an inverse for each row");
    expect(out_offsets.wide == keys.array.wide && inverse.wide == keys.array.wide,
           "indices as wide as the offsets");
  }

  JO_SHARED Fault check_total(int64_t total) const {
    return total <= out.size ? Fault{} : Fault{Fault::kTooSmall, 0, out.size, total};
  }
};

}  // namespace jagged
