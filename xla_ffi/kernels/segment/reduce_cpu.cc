#include "kernels/segment/reduce_cpu.h"

#include "kernels/checks_cpu.h"

namespace jagged::cpu {
namespace {

template <class T, class R>
struct Reduction {
  using State = R;
  RowReader<T> reader;
  Statistic statistic;
  bool packs = rows_pack(reader);

  Columns<T> columns() const { return {reader.width}; }
  int64_t vectors() const { return columns().vectors(); }

  JO_SHARED void fold(int64_t begin, int64_t end, State* states) const {
    if constexpr (Packable<State>) {
      if (packs && end - begin >= kLeastPackedRows) {
        const T* rows = reader.row(begin);
        *states = fold_packed<State, T>((end - begin) * reader.width, reader.width,
                                        [&](int64_t at) { return reader.read(rows, at); });
        return;
      }
    }
    fold_rows(reader, columns(), begin, end, states);
  }

  JO_SHARED void finish(int64_t segment, int64_t count, const State* states) const {
    T* to = statistic.out.as<T>() + segment * reader.width;
    write_statistic(statistic, columns(), to, count, states);
  }
};

}  // namespace

std::unique_ptr<Pass> reduction_pass(const Grouping& grouping, const Matrix& data,
                                     const Statistic& statistic) {
  return statistic.dispatch([&]<class T, class R>(T, R) {
    using State = typename R::template Of<Vec<T>>;
    return fold_pass(grouping, Reduction<T, State>{{data, grouping.order}, statistic});
  });
}

JO_CPU_KERNEL(segment_reduce_v1) {
  const SegmentReduce args(call);
  if (is_better_unsorted(args) && !is_sorted(pool, args.keys)) {
    validate_keys(pool, args.keys);
    return reduce_unsorted(pool, args.keys, args.data, args.statistics[0]);
  }
  const Grouping grouping = group(pool, args.keys);
  Passes passes;
  for (const Statistic& statistic : args.statistics) {
    passes.push_back(reduction_pass(grouping, args.data, statistic));
  }
  run_passes(pool, grouping, args.data.row_bytes(), passes);
}

JO_CPU_KERNEL(segment_count_v1) {
  const SegmentCount args(call);
  const Keys& keys = args.keys;
  validate_keys(pool, keys);
  expect(keys.is_offsets() || keys.rows <= args.out.largest_value(), "counts that fit their dtype");
  args.out.visit([&]<class Count>(Count* counts) {
    keys.array.visit([&](const auto* at) {
      const int64_t segments = keys.segments, rows = keys.rows;
      if (keys.is_offsets()) {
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
