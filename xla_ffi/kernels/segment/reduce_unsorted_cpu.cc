#include "kernels/segment/reduce_unsorted_cpu.h"

#include "kernels/checks_cpu.h"
#include "kernels/segment/reduce_cpu.h"

namespace jagged::cpu {
namespace {

template <class T, class R>
void reduce_wide(Pool& pool, const Grouping& grouping, const Matrix& data,
                 const Statistic statistic) {
  using State = typename R::template Of<Vec<T>>;
  const Columns<T> columns{data.width};
  const int64_t width = data.width, vectors = columns.vectors();
  Table<State> table(grouping, data.row_bytes(), vectors);
  table.fold(pool, [=, rows = data.as<T>()](State* cells, int64_t id, int64_t row) JO_INLINE {
    State* cell = cells + id * vectors;
    const T* from = rows + row * width;
    prefetch_element<kFar>(from, 32 * width, lesser<int64_t>(width * sizeof(T), 8 * kCacheLine));
    for (int64_t i = 0; i < vectors - 1; ++i) cell[i].push(load(from + i * kLanes<T>));
    cell[vectors - 1].push(load(from + width - kLanes<T>));
    return true;
  });
  table.finish(pool, [=](int64_t segment, int64_t count, const State* states) {
    write_statistic(statistic, columns, statistic.out.as<T>() + segment * width, count, states);
  });
}

}  // namespace

bool reduce_unsorted(Pool& pool, const SegmentReduce& args) {
  const Grouping& grouping = args.grouping;
  const Matrix& data = args.data;
  const Statistic& statistic = args.statistics[0];
  if (args.statistics.size() > 1 || !statistic.is_plain() || !is_worth_a_table(grouping, data) ||
      is_sorted(pool, grouping)) {
    return false;
  }
  validate_grouping(pool, grouping);
  statistic.dispatch_plain([&]<class T, class R>(T, R) {
    const auto reduce = [&]<int kCount>() {
      reduce_narrow<T, R, kCount>(pool, grouping, statistic,
                                  [rows = NarrowRows<kCount, T>(data)](auto& state, int64_t row)
                                      JO_INLINE {
                                        state.push(rows[row]);
                                        return true;
                                      });
    };
    if (data.width == 1) return reduce.template operator()<1>();
    if (data.width <= kLanes<T>) return with_narrow_lanes<T, kVectorBytes>(data.width, reduce);
    reduce_wide<T, R>(pool, grouping, data, statistic);
  });
  return true;
}

}  // namespace jagged::cpu
