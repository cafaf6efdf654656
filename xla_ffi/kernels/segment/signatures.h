// The checked operands, results and parameters of the segment kernels, for every back end. N counts
// rows, S segments and D columns.
#pragma once

#include <vector>

#include "declared/product_of_others_v1.h"
#include "declared/segment_arg_extreme_v1.h"
#include "declared/segment_count_v1.h"
#include "declared/segment_cumsum_v1.h"
#include "declared/segment_recurrence_v1.h"
#include "declared/segment_reduce_v1.h"
#include "declared/share_among_winners_v1.h"
#include "kernels/shared/reducers.h"
#include "runtime/grouping.h"

namespace jagged {

// One result of a reduction.
struct Statistic {
  Reduce reduce;
  Matrix out;
  Fill fill;  // The result for an empty segment.

  double correction = 0;
  // The dtype of the terms. It differs from the result's only in a plain reduction of floats.
  DType terms = out.dtype;

  // Without a fill, empty segments give the reduction's identity. A complex result is viewed as
  // pairs of reals.
  static Statistic read(std::string_view name, const std::optional<Scalar>& fill,
                        const Matrix& out);

  JO_HOST_DEVICE Totals totals(int64_t count) const { return {reduce, count, correction}; }

  // The plain reductions are sum, mean, product, min and max. Their reducers work on integers too.
  bool is_plain() const { return reduce <= Reduce::kMax; }

  // Calls `body(T{}, Reducer<R>{})` with the terms' type and the reducer of a plain reduction.
  template <class Body>
  decltype(auto) dispatch_plain(Body&& body) const {
    return dispatch_number(terms, [&](auto element) {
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

  // The same for any reduction.
  template <class Body>
  decltype(auto) dispatch(Body&& body) const {
    if (is_plain()) return dispatch_plain(body);
    return dispatch_float(terms, [&](auto element) {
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
  statistic.terms = statistic.out.dtype;
  return statistic.dispatch_plain([](auto element, auto reducer) {
    using T = decltype(element);
    const typename decltype(reducer)::template Of<Accum<T>> empty{};
    return Fill::of(narrow<T>(empty.finish({Reduce::kSum, 0})));
  });
}

inline Statistic Statistic::read(std::string_view name, const std::optional<Scalar>& fill,
                                 const Matrix& out) {
  Statistic statistic{parse_reduce(name, out.dtype), out.as_reals(), {}};
  expect(statistic.out.dtype == out.dtype ||
             (statistic.reduce <= Reduce::kMean && (!fill || fill->real() == 0)),
         "a sum or mean of complex numbers, with a fill of 0");
  statistic.fill = fill ? fill->fill(statistic.out.dtype) : identity_of(statistic);
  return statistic;
}

// (data [N, D], grouping) -> [S, D] for each name in `reduce`, which is a list such as "sum,max".
// Variance and standard deviation divide by the count minus `correction`.
struct SegmentReduce {
  Matrix data;
  Grouping grouping;
  std::vector<Statistic> statistics;

  explicit SegmentReduce(const declared::segment_reduce_v1& call)
      : data(call.data.matrix()),
        grouping(call.grouping.of(data.rows, call.out.empty() ? -1 : call.out[0].shape[0])) {
    std::string_view names = call.reduce;
    for (const Array& output : call.out) {
      const std::string_view name = names.substr(0, names.find(','));
      names.remove_prefix(min(names.size(), name.size() + 1));
      const Matrix out = output.matrix();
      expect(out.rows == grouping.segments && out.has_rows_like(data),
             "results of one shape, with rows like the data's");
      Statistic statistic = Statistic::read(name, call.fill, out);
      statistic.correction = call.correction.real();
      statistics.push_back(statistic);
    }
    data = data.as_reals();
  }
};

// (grouping of `rows` rows) -> [S]: the number of rows in each segment.
struct SegmentCount {
  Index out;
  Grouping grouping;

  explicit SegmentCount(const declared::segment_count_v1& call)
      : out(call.out.index()), grouping(call.grouping.of(call.rows, out.size)) {}
};

// (data [N, D], amounts [S, D], grouping) -> [N, D]: the gradient of min and max. Each amount is
// divided evenly among the winners, the rows that hold their segment's `largest` or smallest value.
// The extreme is recomputed here rather than saved, so that both sides of the comparison come from
// one buffer and cannot have been rounded differently.
struct ShareAmongWinners {
  Matrix data, amounts, out;
  Grouping grouping;
  bool largest, ties_with_zero;

  explicit ShareAmongWinners(const declared::share_among_winners_v1& call)
      : data(call.data.matrix()),
        amounts(call.amounts.matrix()),
        out(call.out.matrix()),
        grouping(call.grouping.of(data.rows, amounts.rows)),
        largest(call.largest),
        ties_with_zero(call.ties_with_zero) {
    expect(out.is_like(data) && amounts.has_rows_like(data), "rows of one width and dtype");
  }
};

// (data [N, D], grouping) -> [S, D]: the first row that holds the `largest` or the smallest value,
// or -1 for an empty segment.
struct SegmentArgExtreme {
  Matrix data;
  Index out;
  Grouping grouping;
  bool largest;

  explicit SegmentArgExtreme(const declared::segment_arg_extreme_v1& call)
      : data(call.data.matrix()), largest(call.largest) {
    const Matrix rows = call.out.matrix();
    out = rows.index();
    grouping = call.grouping.of(data.rows, rows.rows);
    expect(rows.width == data.width, "a result as wide as the data");
    expect(grouping.is_offsets() || data.rows <= out.largest_value(),
           "row numbers that fit their dtype");
  }
};

// (terms [N, D], grouping) -> [N, D]: running sums within each segment, from its end if `reverse`,
// and without each row's own term if `exclusive`.
struct SegmentCumsum {
  Matrix terms, out;
  Grouping grouping;
  bool exclusive, reverse;

  explicit SegmentCumsum(const declared::segment_cumsum_v1& call)
      : terms(call.terms.matrix()),
        out(call.out.matrix()),
        grouping(call.grouping.of(terms.rows, call.segments)),
        exclusive(call.exclusive),
        reverse(call.reverse) {
    expect(out.is_like(terms), "a result like the data");
    terms = terms.as_reals(), out = out.as_reals();
  }
};

// (data [N, D], grouping) -> [N, D], in float32 or float64: for each row, the product of the other
// rows of its segment. This is the gradient of a product.
struct ProductOfOthers {
  Matrix data, out;
  Grouping grouping;

  explicit ProductOfOthers(const declared::product_of_others_v1& call)
      : data(call.data.matrix()),
        out(call.out.matrix()),
        grouping(call.grouping.of(data.rows, call.segments)) {
    expect(out.is_like(data), "a result like the data");
    expect(out.dtype == DType::kFloat32 || out.dtype == DType::kFloat64, "float32 or float64");
  }
};

// (terms [N, D], factors [N, D], grouping) -> [N, D], in float32 or float64: a first-order linear
// recurrence. A segment's first row (its last if `reverse`) gets `start`, and each next row gets
// factor * result + term, all three taken from the row before. These recurrences are closed under
// differentiation and never divide, so they give the higher derivatives of a product, even at
// zeros.
struct SegmentRecurrence {
  Matrix terms, factors, out;
  Grouping grouping;
  double start;
  bool reverse;

  explicit SegmentRecurrence(const declared::segment_recurrence_v1& call)
      : terms(call.terms.matrix()),
        factors(call.factors.matrix()),
        out(call.out.matrix()),
        grouping(call.grouping.of(terms.rows, call.segments)),
        start(static_cast<double>(call.start)),
        reverse(call.reverse) {
    expect(out.is_like(terms) && factors.is_like(terms), "arrays of one shape and dtype");
    expect(out.dtype == DType::kFloat32 || out.dtype == DType::kFloat64, "float32 or float64");
  }
};

}  // namespace jagged
