#include <bit>

#include "kernels/segment/reduce_cpu.h"

namespace jagged::cpu {
namespace {

constexpr int64_t kWidestUnsorted = 4;

// A table takes a segment's rows one after another, however many, so floats add up as doubles.
template <class T>
using Wide = std::conditional_t<std::is_integral_v<T>, T, double>;

template <bool kOneColumn, class T, class I, class State>
void fold_into_table(const T* data, const I* ids, int64_t begin, int64_t end, int64_t any_width,
                     int64_t segments, State* table, int64_t* counts) {
  const int64_t width = kOneColumn ? 1 : any_width;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t id = ids[row];
    if (!is_within(id, segments)) continue;
    if (counts) ++counts[id];
    for (int64_t column = 0; column < width; ++column) {
      table[id * width + column].push(widen(data[row * width + column]));
    }
  }
}

template <class T, class State>
void reduce_with_tables(Pool& pool, const Keys& keys, const Matrix& data,
                        const Statistic& statistic) {
  const int64_t segments = keys.segments, width = data.width, cells = segments * width;
  // The cut changes the rounding, so it follows the shapes and not the number of threads.
  const int64_t most_parts = keys.rows / greater<int64_t>(8 * segments, 32768);
  const auto parts = static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(most_parts, 1, 16)));
  const T fill = statistic.fill.as<T>(), identity = identity_of(statistic).as<T>();
  const bool counting = statistic.reduce == Reduce::kMean || memcmp(&fill, &identity, sizeof(T));
  const int64_t stride = cells + kCacheLine;
  const Scratch<State> tables(parts * stride);
  const Scratch<int64_t> counts(counting ? parts * stride : 0);

  parallel_tasks(pool, parts, [&](int64_t part) {
    State* table = &tables[part * stride];
    int64_t* count = counting ? &counts[part * stride] : nullptr;
    std::fill_n(table, cells, State{});
    if (count) std::fill_n(count, segments, 0);
    keys.array.visit([&]<class I>(const I* ids) {
      const auto fold =
          width == 1 ? fold_into_table<true, T, I, State> : fold_into_table<false, T, I, State>;
      fold(data.as<T>(), ids, keys.rows * part / parts, keys.rows * (part + 1) / parts, width,
           segments, table, count);
    });
  });
  parallel_for(pool, segments, grain_for(parts * width * 8), [&](int64_t first, int64_t last) {
    for (int64_t part = 1; part < parts; ++part) {
      const int64_t other = part * stride;
      for (int64_t i = first * width; i < last * width; ++i) tables[i].merge(tables[other + i]);
      for (int64_t s = first; counting && s < last; ++s) counts[s] += counts[other + s];
    }
    for (int64_t segment = first; segment < last; ++segment) {
      const Totals totals = statistic.totals(counting ? counts[segment] : 1);
      for (int64_t i = segment * width; i < (segment + 1) * width; ++i) {
        statistic.out.as<T>()[i] =
            totals.count ? narrow<T>(static_cast<Accum<T>>(tables[i].finish(totals))) : fill;
      }
    }
  });
}

}  // namespace

bool is_better_unsorted(const SegmentReduce& args) {
  return !args.keys.is_offsets() && args.data.width <= kWidestUnsorted &&
         args.statistics.size() == 1 && args.statistics[0].is_plain();
}

void reduce_unsorted(Pool& pool, const Keys& keys, const Matrix& data, const Statistic& statistic) {
  statistic.dispatch_plain([&]<class T, class R>(T, R) {
    reduce_with_tables<T, typename R::template Of<Wide<T>>>(pool, keys, data, statistic);
  });
}

}  // namespace jagged::cpu
