// The operands, results and parameters of the segment kernels, checked, for every back end.
#pragma once

#include <vector>

#include "kernels/keys.h"
#include "kernels/segment/reducers.h"

namespace jagged {

// One result of a reduction.
struct Statistic {
  Reduce reduce;
  Matrix out;
  Fill fill;  // For empty segments.

  double correction = 0;

  // Reads the parameters `has_fill` and `fill`. Without a fill, empty segments give the identity.
  static Statistic read(const Call& call, std::string_view name, const Matrix& out);

  JO_SHARED Totals totals(int64_t count) const { return {reduce, count, correction}; }

  // Whether the reducer's whole state is one `value`.
  bool is_plain() const { return reduce <= Reduce::kMax; }

  // Calls `body(T{}, Reducer<R>{})` with the element type and a plain reducer.
  template <class Body>
  decltype(auto) dispatch_plain(Body&& body) const {
    return dispatch_number(out.dtype, [&](auto element) {
      switch (reduce) {
        case Reduce::kProd:
          return body(element, Reducer<Prod>{});
        case Reduce::kMin:
          return body(element, Reducer<Min>{});
        case Reduce::kMax:
          return body(element, Reducer<Max>{});
        default:
          return body(element, Reducer<Sum>{});
      }
    });
  }

  // The same for any reducer.
  template <class Body>
  decltype(auto) dispatch(Body&& body) const {
    if (is_plain()) return dispatch_plain(body);
    return dispatch_float(out.dtype, [&](auto element) {
      if (reduce == Reduce::kLogSumExp) return body(element, Reducer<LogSumExp>{});
      return body(element, Reducer<Moments>{});
    });
  }
};

inline Reduce parse_reduce(std::string_view name, DType dtype) {
  if (name == "sum") return Reduce::kSum;
  if (name == "prod") return Reduce::kProd;
  if (name == "min") return Reduce::kMin;
  if (name == "max") return Reduce::kMax;
  expect(dtype != DType::kInt32 && dtype != DType::kInt64, "floats for this reduction");
  if (name == "var") return Reduce::kVar;
  if (name == "std") return Reduce::kStd;
  if (name == "logsumexp") return Reduce::kLogSumExp;
  expect(name == "mean", "a known reduction");
  return Reduce::kMean;
}

inline Fill identity_of(Statistic statistic) {
  if (statistic.reduce == Reduce::kLogSumExp) statistic.reduce = Reduce::kMax;
  if (!statistic.is_plain()) return {};
  return statistic.dispatch_plain([](auto element, auto reducer) {
    using T = decltype(element);
    return Fill::of(narrow<T>(typename decltype(reducer)::template Of<Accum<T>>{}.value));
  });
}

inline Statistic Statistic::read(const Call& call, std::string_view name, const Matrix& out) {
  Statistic statistic{parse_reduce(name, out.dtype), out, {}};
  statistic.fill = call.flag("has_fill") ? call.fill("fill", out.dtype) : identity_of(statistic);
  return statistic;
}

// (data [N, D], keys) -> [S, D] for each name in `reduce`, which is a list such as "sum,max".
// `correction` is that of var and std.
struct SegmentReduce {
  Matrix data;
  Keys keys;
  std::vector<Statistic> statistics;

  explicit SegmentReduce(const Call& call)
      : data(call.input(0).matrix()),
        keys(Keys::read(call, 1, data.rows, call.output(0).matrix().rows)) {
    std::string_view names = call.text("reduce");
    const bool only_adds = names == "sum";  // As the gradient of moving complex rows does.
    if (only_adds) data = data.as_reals();
    for (const Array& output : call.outputs) {
      const std::string_view name = names.substr(0, names.find(','));
      names.remove_prefix(lesser(names.size(), name.size() + 1));
      const Matrix out = only_adds ? output.matrix().as_reals() : output.matrix();
      expect(out.rows == keys.segments && out.has_rows_like(data),
             "results of one shape, with rows like the data's");
      Statistic statistic = Statistic::read(call, name, out);
      statistic.correction = call.real("correction");
      statistics.push_back(statistic);
    }
  }
};

// (keys) -> the rows in each segment [S], of `rows` in all.
struct SegmentCount {
  Index out;
  Keys keys;

  explicit SegmentCount(const Call& call)
      : out(call.output(0).index()), keys(Keys::read(call, 0, call.integer("rows"), out.size)) {}
};

// (data [N, D], amounts [S, D], keys) -> [N, D]: each amount, shared evenly among the rows that
// hold their segment's extreme, which is the `largest` or the smallest value. This is the gradient
// of min and max. It finds the extreme anew, so both sides of the comparison come from one buffer.
struct ShareAmongWinners {
  Matrix data, amounts, out;
  Keys keys;
  bool largest;

  explicit ShareAmongWinners(const Call& call)
      : data(call.input(0).matrix()),
        amounts(call.input(1).matrix()),
        out(call.output(0).matrix()),
        keys(Keys::read(call, 2, data.rows, amounts.rows)),
        largest(call.flag("largest")) {
    expect(out.is_like(data) && amounts.has_rows_like(data), "rows of one width and dtype");
  }
};

// (data [N, D], keys) -> [S, D]: the first row that holds the `largest` or the smallest value, or
// -1.
struct SegmentArgExtreme {
  Matrix data;
  Index out;
  Keys keys;
  bool largest;

  explicit SegmentArgExtreme(const Call& call)
      : data(call.input(0).matrix()), largest(call.flag("largest")) {
    const Matrix rows = call.output(0).matrix();
    out = Array{rows.data, rows.dtype, 1, {rows.rows * rows.width}}.index();
    keys = Keys::read(call, 1, data.rows, rows.rows);
    expect(rows.width == data.width, "a result as wide as the data");
    expect(keys.is_offsets() || data.rows <= out.largest_value(),
           "row numbers that fit their dtype");
  }
};

// (data [N, D], scales [S, D], keys) -> [N, D]: each row less its segment's mean, times the
// segment's scale, which has the dtype that the data adds up in. This is the gradient of variance.
struct CenterAndScale {
  Matrix data, scales, out;
  Keys keys;

  explicit CenterAndScale(const Call& call)
      : data(call.input(0).matrix()),
        scales(call.input(1).matrix()),
        out(call.output(0).matrix()),
        keys(Keys::read(call, 2, data.rows, scales.rows)) {
    const DType wide = data.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    expect(out.is_like(data) && scales.width == data.width && scales.dtype == wide,
           "rows of one width, and scales of float32 or wider");
  }

  // From here on, the state's `squares` holds the scale. A segment too short to have a variance has
  // scale 0, and no gradient whatever it holds; any other that holds an infinity has NaN.
  template <class V>
  JO_SHARED static void prepare(Moments<V>& moments, V scale) {
    moments.squares = scale == 0 ? V{} : scale + (moments.mean - moments.mean);
  }

  template <class V>
  JO_SHARED static V apply(const Moments<V>& moments, V x) {
    return moments.squares == 0 ? V{} : moments.centered(x) * moments.squares;
  }
};

// (terms [N, D], keys) -> [N, D]: running sums within each segment, from its end if `reverse`,
// and without each row's own term if `exclusive`.
struct SegmentCumsum {
  Matrix terms, out;
  Keys keys;
  bool exclusive, reverse;

  explicit SegmentCumsum(const Call& call)
      : terms(call.input(0).matrix()),
        out(call.output(0).matrix()),
        keys(Keys::read(call, 1, terms.rows, call.integer("segments"))),
        exclusive(call.flag("exclusive")),
        reverse(call.flag("reverse")) {
    expect(out.is_like(terms), "a result like the data");
  }
};

// (terms [N, D], factors [N, D], keys) -> [N, D], in float32 or float64. A segment's first row (its
// last if `reverse`) gets `start`, and each next row gets factor * result + term of the row before.
// These recurrences are closed under differentiation and never divide, so they give the
// derivatives of a product, of any order, at zeros too.
struct SegmentRecurrence {
  Matrix terms, factors, out;
  Keys keys;
  double start;
  bool reverse;

  explicit SegmentRecurrence(const Call& call)
      : terms(call.input(0).matrix()),
        factors(call.input(1).matrix()),
        out(call.output(0).matrix()),
        keys(Keys::read(call, 2, terms.rows, call.integer("segments"))),
        start(call.real("start")),
        reverse(call.flag("reverse")) {
    expect(out.is_like(terms) && factors.is_like(terms), "arrays of one shape and dtype");
    expect(out.dtype == DType::kFloat32 || out.dtype == DType::kFloat64, "float32 or float64");
  }
};

}  // namespace jagged
