#include "kernels/segment/reduce_cpu.h"

#include "kernels/checks_cpu.h"
#include "kernels/segment/reduce_unsorted_cpu.h"

namespace jagged::cpu {
namespace {

// `RowReader` for rows in a given order, with nothing left to decide in the loop. Rows of a large
// table miss the TLB, and the shorter the loop, the more of those misses overlap.
template <class T, class I>
struct GatheringReader {
  static constexpr int64_t kRowsAhead = 32;
  const T* data;
  const I* order;
  int64_t width;

  JO_SHARED const T* row(int64_t position) const { return data + order[position] * width; }
  template <bool>
  JO_SHARED Vec<T> read(const T* row, int64_t column) const {
    return load(row + column);
  }
  JO_SHARED void prefetch(int64_t position, int64_t column, int64_t columns) const {
    prefetch_element<kFar>(data, order[position + kRowsAhead] * width + column,
                           columns * sizeof(T));
  }

  template <int kCount>
  JO_SHARED void sum_narrow(int64_t begin, int64_t end, const T* data_end, void* sums) const {
    Vec<T, kCount> sum{};
    for (int64_t position = begin; position < end; ++position) {
      prefetch(position, 0, 1);
      sum += load_before<kCount>(row(position), data_end);
    }
    memcpy(sums, &sum, sizeof sum);
  }
};

template <class T, class R>
struct Reduction {
  using State = R;
  RowReader<T> reader;
  Statistic statistic;
  Packing<T> packing{reader};

  Columns<T> columns() const { return {reader.width}; }
  int64_t vectors() const { return columns().vectors(); }

  JO_SHARED void fold(int64_t begin, int64_t end, State* states) const {
    // Every other factor of a product may overflow where all of them, in order, do not.
    if constexpr (Packable<State> && !std::is_same_v<State, Prod<Vec<T>>>) {
      if (packing && end - begin >= kLeastPackedRows) {
        const T* rows = reader.row(begin);
        *states = fold_packed<State>(packing, end - begin,
                                     [&](int64_t at) { return reader.read(rows, at); });
        return;
      }
    }
    if constexpr (std::is_same_v<State, Sum<Vec<T>>> && std::is_same_v<Accum<T>, float>) {
      const bool has_rows_ahead =
          end + GatheringReader<T, int32_t>::kRowsAhead <= reader.order.size;
      if (has_rows_ahead) {
        return reader.order.visit([&]<class I>(const I* order) JO_INLINE {
          const GatheringReader<T, I> rows{reader.data, order, reader.width};
          if (rows.width > kLanes<T>) return fold_wide(rows, columns(), begin, end, states);
          *states = {};
          with_narrow_lanes<T, kVectorBytes>(rows.width, [&]<int kCount>() JO_INLINE {
            rows.template sum_narrow<kCount>(begin, end, reader.end, states);
          });
        });
      }
    }
    fold_rows(reader, columns(), begin, end, states);
  }

  // Lengths of 0 to 2 cannot be predicted, so this loop has no branch on them: it reads two rows
  // and masks them. It stores whole vectors too, and the segments after write over the excess.
  __attribute__((noinline)) int64_t run_tiny(const Index offsets, int64_t segment,
                                             int64_t last) const {
    if constexpr (sizeof(State) == kVectorBytes) {
      const RowReader<T> rows = reader;
      if (rows.width > kLanes<T>) return segment;
      const int64_t stop = last - ceil_div<int64_t>(kLanes<T>, rows.width),
                    end = offsets[offsets.size - 1];
      const Vec<T> fill = splat<T>(widen(statistic.fill.as<T>())), none = State{}.value;
      [[maybe_unused]] const bool is_mean = statistic.reduce == Reduce::kMean;
      T* const out = statistic.out.as<T>();
      for (; segment < stop; ++segment) {
        const int64_t begin = offsets[segment], count = offsets[segment + 1] - begin;
        if (count > 2 || begin + 2 > end) break;
        if (rows.order.data) rows.prefetch(begin, 0, 1);
        const Vec<T> counts = constant<Vec<T>>(static_cast<int>(count));
        State state;
        state.push(rows.read(rows.row(begin), 0));
        state.push(counts > 1 ? rows.read(rows.row(begin + 1), 0) : none);
        if constexpr (std::is_floating_point_v<Accum<T>>) {
          if (is_mean) state.value /= counts;
        }
        store(out + segment * rows.width, counts > 0 ? state.value : fill);
      }
    }
    return segment;
  }

  JO_SHARED void finish(int64_t segment, int64_t count, const State* states) const {
    T* to = statistic.out.as<T>() + segment * reader.width;
    write_statistic(statistic, columns(), to, count, states);
  }
};

}  // namespace

std::unique_ptr<Pass> reduction_pass(const Ordering& ordering, const Matrix& data,
                                     const Statistic& statistic) {
  return statistic.dispatch([&]<class T, class R>(T, R) {
    using State = typename R::template Of<Vec<T>>;
    return fold_pass(ordering, Reduction<T, State>{{data, ordering.order}, statistic});
  });
}

JO_CPU_KERNEL(segment_reduce_v1) {
  const SegmentReduce args(call);
  if (reduce_unsorted(pool, args)) return;
  const Ordering ordering = group(pool, args.grouping);
  Passes passes;
  for (const Statistic& statistic : args.statistics) {
    passes.push_back(reduction_pass(ordering, args.data, statistic));
  }
  run_passes(pool, ordering, args.data.row_bytes(), passes);
}

JO_CPU_KERNEL(segment_count_v1) {
  const SegmentCount args(call);
  const Grouping& grouping = args.grouping;
  validate_grouping(pool, grouping);
  expect(grouping.is_offsets() || grouping.rows <= args.out.largest_value(),
         "counts that fit their dtype");
  args.out.visit([&]<class Count>(Count* counts) {
    grouping.array.visit([&](const auto* at) {
      const int64_t segments = grouping.segments, rows = grouping.rows;
      if (grouping.is_offsets()) {
        for (int64_t s = 0; s < segments; ++s) counts[s] = static_cast<Count>(at[s + 1] - at[s]);
        return;
      }
      std::fill_n(counts, segments, 0);
      for (int64_t row = 0; row < rows; ++row) {
        if (is_within(at[row], segments)) ++counts[at[row]];
      }
    });
  });
}

}  // namespace jagged::cpu
