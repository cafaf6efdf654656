// Which keys a query sees, for every back end. Both are told by their positions among a segment's
// keys. A query's may be negative, as the ends of the two are aligned.
#pragma once

#include "runtime/portable.h"

namespace jagged {

struct Interval {
  int64_t begin = 0, end = 0;

  JO_SHARED bool is_empty() const { return begin >= end; }
  JO_SHARED int64_t size() const { return greater<int64_t>(0, end - begin); }
  JO_SHARED bool has(int64_t i) const { return begin <= i && i < end; }
  JO_SHARED bool covers(Interval other) const { return begin <= other.begin && other.end <= end; }

  JO_SHARED Interval operator&(Interval other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }
  // The shortest that covers both.
  JO_SHARED Interval operator|(Interval other) const {
    if (is_empty() || other.is_empty()) return is_empty() ? other : *this;
    return {lesser(begin, other.begin), greater(end, other.end)};
  }
};

// The second is empty, or lies after the first.
struct Intervals {
  Interval first, second;

  // `b` does not end before `a` begins.
  static JO_SHARED Intervals of(Interval a, Interval b) {
    if (a.is_empty() || b.is_empty() || b.begin <= a.end) return {a | b, {}};
    return {a, b};
  }

  JO_SHARED Interval hull() const { return first | second; }
  JO_SHARED Interval hull_within(Interval bounds) const {
    return (first & bounds) | (second & bounds);
  }
};

// Keys from `history` on are candidates. What is said of several queries or keys is exact for one.
struct Mask {
  int64_t keys, history, context, left, right;

  // Of the keys that are no candidates.
  JO_SHARED Interval history_seen_by(int64_t query) const {
    if (query >= 0 && query < context) return {0, history};
    const int64_t own = stand(query), first = stand(0);
    return {own - left <= first ? 0 : own - left,
            own + right < first ? 0 : lesser(own + right + 1, history)};
  }

  JO_SHARED Intervals keys_seen_by_any(Interval queries) const {
    const bool has_context = !(queries & Interval{0, context}).is_empty();
    return Intervals::of({history_seen_by(queries.begin).begin,
                          has_context ? history : history_seen_by(queries.end - 1).end},
                         candidates(queries));
  }

  JO_SHARED Interval keys_seen_by_all(Interval queries) const {
    const Interval common = history_seen_by(queries.begin) & history_seen_by(queries.end - 1);
    return context > 0 && queries.has(context) ? common & history_seen_by(context) : common;
  }

  JO_SHARED Intervals queries_that_see_any(Interval some) const {
    if (some.begin >= history) return {some, {}};
    const Interval near = reaching(some.begin, lesser(some.end, history) - 1);
    return Intervals::of({0, lesser(context, keys)}, near | candidates(some));
  }

  // The context may be left out.
  JO_SHARED Interval queries_that_see_all(Interval some) const {
    return some.end > history ? Interval{} : reaching(some.end - 1, some.begin);
  }

  // Every later query sees a key too, if there is one.
  JO_SHARED int64_t first_query_to_see() const {
    return history == 0 ? 0 : lesser<int64_t>(0, stand(0) - right);
  }

 private:
  // Where a row stands, as far as the window goes.
  JO_SHARED int64_t stand(int64_t position) const {
    return position < 0 ? position : lesser(greater(position, context - 1), history);
  }

  JO_SHARED Interval candidates(Interval among) const {
    return {greater(among.begin, history), among.end};
  }

  // The queries whose windows reach right to one key, and left to another.
  JO_SHARED Interval reaching(int64_t rightward, int64_t leftward) const {
    const int64_t last = stand(leftward) + left;
    return {stand(rightward) - right, last >= history ? keys : last + 1};
  }
};

}  // namespace jagged
