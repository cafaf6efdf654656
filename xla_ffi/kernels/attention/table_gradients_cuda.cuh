// The gradients of attention's bias tables, from the gradients of one tile of scores at a time.
#pragma once

#include "kernels/attention/exact_sums_cuda.cuh"
#include "kernels/attention/signatures.h"
#include "runtime/cuda/rematerialize.cuh"

namespace jagged::cuda {

// Finds columns of the time table. Adjacent keys mostly share one, so it remembers the last.
class TimeBucket {
 public:
  JO_DEVICE int of(TimeBias table, int64_t query_time, int64_t key_time) {
    if (const int64_t gap = table.gap(query_time, key_time); gap < low_ || gap >= high_) {
      table.boundaries = rematerialize(table.boundaries);
      column_ = static_cast<int>(table.column(gap));
      low_ = column_ > 0 ? table.boundaries[column_ - 1] : 0;
      high_ = column_ < table.boundaries.size ? table.boundaries[column_] : INT64_MAX;
    }
    return column_;
  }

 private:
  int64_t low_ = 0, high_ = 0;
  int column_ = 0;
};

template <class A>
struct TableSums {
  ExactSums<A> by_position, by_time;

  TableSums(Stream& stream, const AttentionBackward& args)
      : by_position(stream, args.d_position.span()), by_time(stream, args.d_time.span()) {}

  void write(Stream& stream, const AttentionBackward& args) const {
    by_position.write(stream, args.d_position);
    by_time.write(stream, args.d_time);
  }
};

// One thread's share of the work, in a block of `kThreads` with tiles of `kSide` lines.
template <class A, int kSide, int kThreads>
class TableGradients {
 public:
  // `d_score(query, key)` is 0 where the mask hides the key, and `info_of(query)` describes a
  // query. Both count from the tile's corner. The tile's first key is at `position`, in row
  // `key_row`.
  template <class DScore, class InfoOf>
  JO_DEVICE void add(const AttentionBackward& args, const TableSums<A>& sums, int queries, int keys,
                     int64_t position, int64_t key_row, const DScore& d_score,
                     const InfoOf& info_of) {
    const ScoreModifiers& modifiers = args.modifiers;
    // For the position table, each thread sums one diagonal, which shares an entry.
    const int group = static_cast<int>(min<int64_t>(args.group, queries));
    JO_NO_UNROLL
    for (int line = threadIdx.x; args.d_position && line < queries + group * (keys - 1);
         line += kThreads) {
      int query = line < queries ? line : (line - queries) % group;
      int key = line < queries ? 0 : (line - queries) / group + 1;
      const QueryInfo info = info_of(query);
      const int64_t entry =
          args.d_position.entry(info.head, modifiers.position_column(info, position + key));
      A sum = 0;
      for (; query < queries && key < keys; query += group, ++key) sum += d_score(query, key);
      by_position_.add(sums.by_position, entry, sum);
    }
    // For the time table, it takes a run of one query's keys.
    constexpr int kRuns = kThreads / kSide, kEach = kSide / kRuns;
    const int query = threadIdx.x / kRuns, first = threadIdx.x % kRuns * kEach;
    if (!args.d_time || query >= queries) return;
    const QueryInfo info = info_of(query);
    TimeBucket bucket;
    JO_NO_UNROLL
    for (int key = first; key < first + kEach; ++key) {
      const A term = d_score(query, key);
      if (term == 0) continue;
      const int column =
          bucket.of(modifiers.time, info.time, modifiers.time.of_keys[key_row + key]);
      by_time_.add(sums.by_time, args.d_time.entry(info.head, column), term);
    }
  }

  JO_DEVICE void flush(const TableSums<A>& sums) {
    by_position_.flush(sums.by_position);
    by_time_.flush(sums.by_time);
  }

 private:
  EntryAccumulator<A> by_position_, by_time_;
};

}  // namespace jagged::cuda
