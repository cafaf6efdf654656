// Tiny segments of one column, a vector's worth at a time.
//
// Their lengths cannot be predicted, so nothing here branches on them. Each lane takes a segment,
// and works out what it would give with each number of rows.
#pragma once

#include "kernels/shared/fold_cpu.h"

namespace jagged::cpu {

inline constexpr int kMostTinyRows = 3;

inline bool are_mostly_tiny(const Index& offsets, int64_t first, int64_t last) {
  return 2 * (offsets[last] - offsets[first]) <= 5 * (last - first);
}

template <class T>
class TinySegments {
 public:
  static constexpr int kCount = kLanes<T>;

  // The segments from `first` on. The ordering has `kMostTinyRows` live positions from each start.
  TinySegments(const Index& offsets, const Index& order, int64_t first) : first_(first) {
    offsets.visit([&](const auto* all) JO_INLINE {
      for (int lane = 0; lane < kCount; ++lane) {
        sizes_[lane] = all[first + lane + 1] - all[first + lane];
        counts_[lane] = static_cast<Accum<T>>(lesser<int64_t>(sizes_[lane], kMostTinyRows));
        for (int nth = 0; nth < kMostTinyRows; ++nth) rows_[nth][lane] = all[first + lane] + nth;
      }
    });
    if (!order.data) return;
    order.visit([&](const auto* numbers) JO_INLINE {
      for (auto& rows : rows_) {
        for (int64_t& row : rows) row = numbers[row];
      }
    });
  }

  int64_t first() const { return first_; }
  int64_t size(int lane) const { return sizes_[lane]; }
  int64_t row(int64_t nth, int lane) const { return rows_[nth][lane]; }
  bool has_longer() const {
    int64_t longest = 0;
    for (const int64_t size : sizes_) longest = greater(longest, size);
    return longest > kMostTinyRows;
  }

  // Which segments have at least so many rows.
  JO_SHARED auto have(int rows) const { return load(counts_) >= constant<Vec<T>>(rows); }

  // Each segment's `nth` row. A shorter segment gets some other row.
  JO_SHARED Vec<T> read(const RowReader<T>& matrix, int nth) const {
    return in_lanes([&](int lane) JO_INLINE { return *matrix.at(rows_[nth][lane]); });
  }

  template <class U>
  JO_SHARED Vec<T> read_by_segment(const RowReader<U>& matrix) const {
    return in_lanes([&](int lane) JO_INLINE { return *matrix.at(first_ + lane); });
  }

  // Writes the rows of a row-shaped result. Those of longer segments have to be written again.
  JO_SHARED void write(T* out, const Vec<T> (&results)[kMostTinyRows]) const {
    T values[kCount], unused;
    for (int nth = 0; nth < kMostTinyRows; ++nth) {
      store(values, results[nth]);
      for (int lane = 0; lane < kCount; ++lane) {
        T* const targets[] = {&unused, out + rows_[nth][lane]};
        *targets[sizes_[lane] > nth] = values[lane];
      }
    }
  }

  // Folds each `read(nth)`, calls `prepare(state)`, and writes each `apply(state, row)`.
  template <class State, class Read, class Prepare, class Apply>
  JO_SHARED void fold_and_write(T* out, const Read& read, const Prepare& prepare,
                                const Apply& apply) const {
    decltype(read(0)) rows[kMostTinyRows];
    Vec<T> results[kMostTinyRows] = {};
    State state;
    for (int count = 1; count <= kMostTinyRows; ++count) {
      state.push(rows[count - 1] = read(count - 1));
      State prepared = state;
      prepare(prepared);
      for (int nth = 0; nth < count; ++nth) {
        results[nth] = have(count) ? apply(prepared, rows[nth]) : results[nth];
      }
    }
    write(out, results);
  }

 private:
  template <class Number>
  JO_SHARED static Vec<T> in_lanes(const Number& number) {
    return [&]<size_t... kLane>(std::index_sequence<kLane...>) JO_INLINE {
      if constexpr (kIsHalf<decltype(number(0))>) {
        const T halves[] = {number(kLane)...};
        return load(halves);
      } else {
        return Vec<T>{number(kLane)...};
      }
    }(std::make_index_sequence<kCount>());
  }

  int64_t first_, sizes_[kCount], rows_[kMostTinyRows][kCount];
  Accum<T> counts_[kCount];
};

// Calls `across(tiny segments)` for as many of segments first:last as fill vectors, if that pays,
// and after it `one(segment)` for each that is longer. Returns where it stopped.
template <class T, class Across, class One>
JO_SHARED int64_t run_across(const Index& offsets, const RowReader<T>& reader, int64_t first,
                             int64_t last, const Across& across, const One& one) {
  if (reader.width != 1 || !are_mostly_tiny(offsets, first, last)) return first;
  const int64_t last_start = offsets[offsets.size - 1] - kMostTinyRows;
  for (; first + kLanes<T> <= last; first += kLanes<T>) {
    if (offsets[first + kLanes<T>] > last_start) break;
    const TinySegments<T> segments(offsets, reader.order, first);
    across(segments);
    if (!segments.has_longer()) continue;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if (segments.size(lane) > kMostTinyRows) one(first + lane);
    }
  }
  return first;
}

}  // namespace jagged::cpu
