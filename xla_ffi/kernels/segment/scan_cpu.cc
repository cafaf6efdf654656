#include "kernels/segment/fold_cpu.h"
#include "kernels/segment/passes_cpu.h"
#include "kernels/segment/signatures.h"

namespace jagged::cpu {
namespace {

// A scan's `Rule` says what one row does to one vector of columns:
//   Summary              the effect of a run of rows, and `summary(element)` that of one row;
//   Cursor               the running value, `cursor(summary)` its value after the earlier rows;
//   step(cursor, element)  moves it over a row, and returns that row's result.
// An element is counted from the start of an array, and all of a scan's arrays have one shape.
template <class T>
struct CumsumRule {
  using Summary = Sum<Vec<T>>;
  // The earlier pieces' total is kept apart, so that small terms are not lost against it.
  struct Cursor {
    Vec<T> before, within;
  };
  RowReader<T> terms;
  bool exclusive;

  JO_SHARED Summary summary(int64_t element) const { return {terms.read(terms.data, element)}; }
  JO_SHARED Cursor cursor(const Summary& earlier) const { return {earlier.value, Vec<T>{}}; }
  JO_SHARED Vec<T> step(Cursor& cursor, int64_t element) const {
    const Vec<T> without = cursor.within;
    cursor.within += summary(element).value;
    return cursor.before + (exclusive ? without : cursor.within);
  }
};

template <class T>
struct RecurrenceRule {
  using Summary = Affine<Vec<T>>;
  using Cursor = Vec<T>;
  RowReader<T> terms, factors;
  T start;

  JO_SHARED Summary summary(int64_t element) const {
    return {factors.read(factors.data, element), terms.read(terms.data, element)};
  }
  JO_SHARED Cursor cursor(const Summary& earlier) const {
    return start == 0 ? earlier.term : earlier(splat<T>(start));
  }
  JO_SHARED Vec<T> step(Cursor& cursor, int64_t element) const {
    return std::exchange(cursor, summary(element)(cursor));
  }
};

template <class T, class Rule>
class ScanPass final : public Pass {
  using Summary = typename Rule::Summary;
  using Cursor = typename Rule::Cursor;

 public:
  ScanPass(const Ordering& ordering, const Rule& rule, const Matrix& out, bool reverse)
      : ordering_(ordering),
        rule_(rule),
        out_(out.as<T>()),
        columns_{out.width},
        reverse_(reverse) {}

  void reserve(int64_t slots) override { slots_ = Scratch<Summary>(slots * columns_.vectors()); }

  void run_short(int64_t first, int64_t last) override {
    const Scratch<Cursor> cursors(columns_.vectors());
    for (int64_t segment = first; segment < last; ++segment) {
      const int64_t begin = ordering_.offsets[segment], end = ordering_.offsets[segment + 1];
      if (end - begin <= kPieceRows) walk(begin, end, nullptr, cursors.data());
    }
  }

  void fold(const Piece& piece) override {
    Summary* summaries = slot(piece.slot);
    std::fill_n(summaries, columns_.vectors(), Summary{});
    for (int64_t i = 0; i < piece.end - piece.begin; ++i) {
      const int64_t row = ordering_.row(nth(piece.begin, piece.end, i)) * columns_.width;
      for (int64_t v = 0; v < columns_.vectors(); ++v) {
        summaries[v].merge(rule_.summary(row + columns_.start(v)));
      }
    }
  }

  // Makes each slot the summary of all pieces up to it, in two sweeps of logarithmic depth.
  void merge(const LongSegment& segment) override {
    const int64_t first = segment.first, count = segment.pieces;
    const auto sweep = [&](int64_t from, int64_t step) {
      for (int64_t i = from; i < count; i += 2 * step) {
        const Summary* earlier = slot(nth(first, first + count, i - step));
        Summary* later = slot(nth(first, first + count, i));
        for (int64_t v = 0; v < columns_.vectors(); ++v) {
          Summary both = earlier[v];
          both.merge(later[v]);
          later[v] = both;
        }
      }
    };
    int64_t step = 1;
    for (; 2 * step <= count; step *= 2) sweep(2 * step - 1, step);
    for (step /= 2; step >= 1; step /= 2) sweep(3 * step - 1, step);
  }

  bool writes_rows() const override { return true; }

  void spread(const Piece& piece) override {
    const bool opens =
        reverse_ ? piece.end == ordering_.offsets[piece.segment + 1] : piece.slot == piece.first;
    const Summary* earlier = opens ? nullptr : slot(piece.slot + (reverse_ ? 1 : -1));
    walk(piece.begin, piece.end, earlier, Scratch<Cursor>(columns_.vectors()).data());
  }

 private:
  Summary* slot(int64_t number) const { return &slots_[number * columns_.vectors()]; }
  int64_t nth(int64_t begin, int64_t end, int64_t i) const {
    return reverse_ ? end - 1 - i : begin + i;
  }

  void walk(int64_t begin, int64_t end, const Summary* earlier, Cursor* cursors) const {
    const Rule rule = rule_;
    const Columns<T> columns = columns_;
    const int64_t direction = reverse_ ? -1 : 1;
    T* const out = out_;
    const auto each_row = [&](const auto& step) JO_INLINE {
      for (int64_t i = begin, at = nth(begin, end, 0); i < end; ++i, at += direction) {
        rule.terms.prefetch_row_of(rule.terms.data, at);
        rule.terms.prefetch_row_of(out, at);
        step(rule.terms.row(at) - rule.terms.data);
      }
    };
    if (columns.width <= kLanes<T>) {
      Cursor cursor = rule.cursor(earlier ? *earlier : Summary{});
      each_row([&](int64_t row) { store_first(out + row, rule.step(cursor, row), columns.width); });
      return;
    }
    for (int64_t v = 0; v < columns.vectors(); ++v) {
      cursors[v] = rule.cursor(earlier ? earlier[v] : Summary{});
    }
    each_row([&](int64_t row) {
      columns.write(out + row,
                    [&](int64_t v, int64_t at) { return rule.step(cursors[v], row + at); });
    });
  }

  const Ordering& ordering_;
  const Rule rule_;
  T* const out_;
  const Columns<T> columns_;
  const bool reverse_;
  Scratch<Summary> slots_;
};

template <class T, class Rule>
void scan(Pool& pool, const Ordering& ordering, const Rule& rule, const Matrix& out, bool reverse) {
  fill_slack(pool, ordering, out);
  run_pass(pool, ordering, 2 * out.row_bytes(),
           std::make_unique<ScanPass<T, Rule>>(ordering, rule, out, reverse));
}

}  // namespace

JO_CPU_KERNEL(segment_cumsum_v1) {
  const SegmentCumsum args(call);
  const Ordering ordering = group(pool, args.grouping);
  dispatch_number(args.out.dtype, [&]<class T>(T) {
    const CumsumRule<T> rule{{args.terms, ordering.order}, args.exclusive};
    scan<T>(pool, ordering, rule, args.out, args.reverse);
  });
}

JO_CPU_KERNEL(segment_recurrence_v1) {
  const SegmentRecurrence args(call);
  const Ordering ordering = group(pool, args.grouping);
  const auto run = [&]<class T>(T start) {
    const RecurrenceRule<T> rule{{args.terms, ordering.order}, {args.factors, {}}, start};
    scan<T>(pool, ordering, rule, args.out, args.reverse);
  };
  args.out.dtype == DType::kFloat32 ? run(static_cast<float>(args.start)) : run(args.start);
}

}  // namespace jagged::cpu
