// Argmax, argmin and the gradient of max and min on the CPU. The winners of segment s in column d
// are the rows that attain its extreme of data [N, D].
//
//   segment_arg_extreme:  out[s, d] = the first winner, or -1
//   share_among_winners:  out[i, d] = amounts[s, d] / number of winners if i is one, else 0
//
// Threads take runs of short segments or pieces of long ones. The gradient of narrow rows with
// unsorted ids skips the sort, and uses a table of accumulators.
#include "kernels/segment/signatures.h"
#include "kernels/shared/accumulators_cpu.h"
#include "kernels/shared/checks_cpu.h"
#include "kernels/shared/packed_cpu.h"

namespace jagged::cpu {
namespace {

template <class T>
struct GradientSharing {
  using State = Ties<Vec<T>>;
  RankingReader<T> reader;
  RowReader<T> amounts;
  T* out;
  bool ties_with_zero;
  Packing<T> packing{reader};

  Columns<T> columns() const { return {reader.width}; }
  int64_t vectors() const { return columns().vectors(); }
  bool packs(int64_t begin, int64_t end) const {
    return packing && end - begin >= 2 * kMinPackedRows;
  }

  JO_HOST_DEVICE void fold(int64_t begin, int64_t end, State* states) const {
    if (!packs(begin, end)) return fold_rows(reader, columns(), begin, end, states);
    PieceBuffer<T> buffer;
    const auto rows = adjacent_rows(reader, begin, end, buffer);
    *states = fold_packed<State>(packing, end - begin,
                                 [&](int64_t at) JO_INLINE { return reader.ranked(rows(at)); });
  }

  // Replaces each state's `count` of winners by one winner's share of the amount.
  JO_HOST_DEVICE void finish(int64_t segment, int64_t count, State* states) const {
    for (int64_t i = 0; count > 0 && i < vectors(); ++i) {
      states[i].count = amounts.read(amounts.row(segment), columns().start(i)) /
                        states[i].sharers(ties_with_zero);
    }
  }

  JO_HOST_DEVICE void map_rows(int64_t begin, int64_t end, const State* states) const {
    if (packs(begin, end)) {
      const State state = in_all_lanes(packing, *states);
      PieceBuffer<T> buffer;
      const auto rows = adjacent_rows(reader, begin, end, buffer);
      return write_packed(packing, out + begin * reader.width, end - begin,
                          [&](int64_t at)
                              JO_INLINE { return share(state, reader.ranked(rows(at))); });
    }
    write_rows(reader, out, begin, end, [&](const T* row, int64_t i, int64_t column) JO_INLINE {
      return share(states[i], reader.read(row, column));
    });
  }

  JO_HOST_DEVICE void run_lanewise(const TinySegments<T>& tiny) const {
    const Vec<T> amount = tiny.read_by_segment(amounts);
    tiny.template fold_and_write<State>(
        out, [&](int nth) JO_INLINE { return reader.ranked(tiny.read(reader, nth)); },
        [&](State& state) { state.count = amount / state.sharers(ties_with_zero); },
        [](const State& state, Vec<T> x) { return share(state, x); });
  }

  JO_HOST_DEVICE static Vec<T> share(const State& state, Vec<T> x) {
    return where_winner(x, state.best.value, state.count);
  }
};

template <class T, int kCount>
void share_unsorted(Pool& pool, const ShareAmongWinners& args) {
  using State = Ties<Vec<T, kCount>>;
  const NarrowRows<kCount, T> data(args.data), amounts(args.amounts);
  const auto ranked = [data, sign = static_cast<Accum<T>>(args.largest ? 1 : -1)](int64_t row)
                          JO_INLINE { return data[row] * sign; };
  AccumulatorTable<State> table(args.grouping, args.data.row_bytes());
  table.fold(pool, [ranked](State* cells, int64_t id, int64_t row) JO_INLINE {
    cells[id].push(ranked(row));
    return true;
  });
  table.finish(pool, [amounts, &args](int64_t segment, int64_t, State* state) {
    state->count = amounts[segment] / state->sharers(args.ties_with_zero);
  });
  table.map_rows(pool, args.out.as<T>(), args.out.width,
                 [ranked](const State& state, int64_t row) JO_INLINE {
                   return where_winner(ranked(row), state.best.value, state.count);
                 });
}

template <class T>
struct ArgExtreme {
  using State = FirstLargest<Vec<T>>;
  RankingReader<T> reader;
  const Ordering& ordering;
  Index out;
  Packing<T> packing{reader};

  Columns<T> columns() const { return {reader.width}; }
  int64_t vectors() const { return columns().vectors(); }

  JO_HOST_DEVICE void fold(int64_t begin, int64_t end, State* states) const {
    if (packing && end - begin >= kMinPackedRowsForMoments) return fold_long(begin, end, *states);
    fold_rows(reader, columns(), begin, end, states);
  }

  // For packed narrow rows: finds each column's largest value, and then the first element that
  // holds it.
  __attribute__((noinline)) void fold_long(int64_t begin, int64_t end, State& state) const {
    PieceBuffer<T> buffer;
    const auto rows = adjacent_rows(reader, begin, end, buffer);
    const auto ranked = [&](int64_t at) JO_INLINE { return reader.ranked(rows(at)); };
    const Vec<T> best = fold_packed<Max<Vec<T>>>(packing, end - begin, ranked).value;
    const auto first = fold_packed<Min<Vec<T>>>(packing, end - begin, [&](int64_t at) JO_INLINE {
      const Vec<T> x = ranked(at), places = lane_numbers<T>() + static_cast<Accum<T>>(at);
      return ((x == best) | (x != x)) ? places : highest<Vec<T>>();
    });
    state = {best, typename State::Place{}, end - begin};
    for (int column = 0; column < reader.width; ++column) {
      state.place[column] = static_cast<int>(first.value[column]) / static_cast<int>(reader.width);
    }
  }

  JO_HOST_DEVICE void run_lanewise(const TinySegments<T>& tiny) const {
    State state;
    typename State::Place places{};
    for (int count = 1; count <= kMaxTinyRows; ++count) {
      state.push(reader.ranked(tiny.read(reader, count - 1)));
      places = tiny.have(count) ? state.place : places;
    }
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      out.set(tiny.first() + lane, tiny.row(places[lane], lane) | -int64_t{tiny.size(lane) == 0});
    }
  }

  JO_HOST_DEVICE void finish(int64_t segment, int64_t count, const State* states) const {
    // Positions are held in integer lanes as wide as the values.
    expect(sizeof(Accum<T>) == 8 || count <= INT32_MAX, "segments of fewer than 2^31 rows");
    const int64_t begin = ordering.offsets[segment], lanes = min<int64_t>(kLanes<T>, reader.width);
    for (int64_t i = 0; i < vectors(); ++i) {
      const int64_t first = segment * reader.width + columns().start(i);
      for (int64_t lane = 0; lane < lanes; ++lane) {
        out.set(first + lane, count > 0 ? ordering.row(begin + states[i].place[lane]) : -1);
      }
    }
  }
};

}  // namespace

JO_CPU_KERNEL(segment_arg_extreme_v1) {
  const SegmentArgExtreme args(call);
  const Ordering ordering = group(pool, args.grouping);
  dispatch_number(args.data.dtype, [&]<class T>(T) {
    const ArgExtreme<T> body{{{args.data, ordering.order}, args.largest}, ordering, args.out};
    run_pass(pool, ordering, args.data.row_bytes(), fold_pass(ordering, body));
  });
}

JO_CPU_KERNEL(share_among_winners_v1) {
  const ShareAmongWinners args(call);
  if (suits_table_then_map(pool, args.grouping, args.data)) {
    validate_grouping(pool, args.grouping);
    return dispatch_float(args.data.dtype, [&]<class T>(T) {
      with_narrow_lanes<T, kMaxMappedRowBytes>(
          args.data.width, [&]<int kCount>() { share_unsorted<T, kCount>(pool, args); });
    });
  }
  const Ordering ordering = group(pool, args.grouping);
  fill_slack(pool, ordering, args.out);
  dispatch_float(args.data.dtype, [&]<class T>(T) {
    const GradientSharing<T> body{{{args.data, ordering.order}, args.largest},
                                  {args.amounts, {}},
                                  args.out.as<T>(),
                                  args.ties_with_zero};
    run_pass(pool, ordering, args.data.row_bytes(), fold_pass(ordering, body));
  });
}

}  // namespace jagged::cpu
