// Plain reductions of rows with unsorted ids, without sorting them.
#pragma once

#include "kernels/segment/reduce_cpu.h"
#include "kernels/shared/table_cpu.h"

namespace jagged::cpu {

// Returns false, with the result still to be written, where sorting the ids is better.
bool reduce_unsorted(Pool& pool, const SegmentReduce& args);

// Adds each row, `weights[row] * data[sources[row]]`, straight to the result. Either of those two
// may be without data, and ids out of range are slack.
void sum_in_place(const Grouping& grouping, const Matrix& data, const Index& sources,
                  const Matrix& weights, const Matrix& out);

// Whether the call is small enough for that to beat a sort, and it would give the same bits.
bool suits_sum_in_place(Pool& pool, const Grouping& grouping, const Matrix& data,
                        const Matrix& weights, const Statistic& statistic);

// A float32 sum that is kept in float64 is accurate at any length, without a count of its rows.
template <class V>
struct WideSum {
  using Wide = std::conditional_t<std::is_arithmetic_v<V>, double, Vec<double, sizeof(V) / 4>>;
  Wide value{};

  template <class To, class From>
  JO_SHARED static To converted(From x) {
    if constexpr (std::is_arithmetic_v<V>) {
      return static_cast<To>(x);
#ifdef __AVX2__
    } else if constexpr (sizeof(To) == 32) {
      return _mm256_cvtps_pd(x);  // GCC would convert each half apart.
#endif
    } else {
      return __builtin_convertvector(x, To);
    }
  }

  JO_SHARED void push(V x) { value += converted<Wide>(x); }
  JO_SHARED void merge(const WideSum& later) { value += later.value; }
  JO_SHARED V finish(const Totals&) const { return converted<V>(value); }
};

// `push(state, row)` gives a reducer `R` a row of `kCount` lanes, or returns false if it is slack.
template <class T, class R, int kCount, class Push>
void reduce_narrow(Pool& pool, const Grouping& grouping, const Statistic statistic,
                   const Push& push) {
  using V = std::conditional_t<kCount == 1, Accum<T>, Vec<T, kCount>>;
  const auto run = [&]<class State, bool kCounts>() {
    Table<State, kCounts> table(grouping, statistic.out.row_bytes());
    table.fold(pool, [push](State* cells, int64_t id, int64_t row)
                         JO_INLINE { return push(cells[id], row); });
    table.finish(pool, [statistic](int64_t segment, int64_t count, const State* state) JO_INLINE {
      if constexpr (std::is_same_v<R, Reducer<Sum>> && std::is_floating_point_v<Accum<T>>) {
        if (__builtin_expect(statistic.out.dtype != statistic.terms, 0)) {
          const V sum = state->finish({Reduce::kSum, count});
          const int64_t width = statistic.out.width;
          Vec<T> sums{};
          memcpy(&sums, &sum, sizeof sum);
          return write_converted<Accum<T>>(statistic, width, segment * width, count, &sums);
        }
      }
      const V values[] = {constant<V>(widen(statistic.fill.as<T>())),
                          state->finish(statistic.totals(count))};
      T* to = statistic.out.as<T>() + segment * statistic.out.width;
      if constexpr (kCount == 1) {
        *to = narrow<T>(values[count > 0]);
      } else {
        store_first(to, values[count > 0], statistic.out.width);
      }
    });
  };
  if constexpr (std::is_same_v<R, Reducer<Sum>> && std::is_same_v<Accum<T>, float> &&
                2 * sizeof(V) <= lesser<size_t>(kVectorBytes, 32)) {
    if (statistic.reduce == Reduce::kSum && statistic.fill.as<uint32_t>() == 0) {
      return run.template operator()<WideSum<V>, false>();
    }
  }
  run.template operator()<typename R::template Of<V>, true>();
}

}  // namespace jagged::cpu
