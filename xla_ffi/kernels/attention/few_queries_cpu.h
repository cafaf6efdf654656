// Attention with so few queries that a panel's lanes would stay empty, as in decoding. Keys go
// across the lanes instead, and k and then v are read once, in the order in which they lie.
#pragma once

#include "kernels/attention/blocks_cpu.h"

namespace jagged::cpu {

// Forward and backward have to agree on this, or their scores would be rounded differently.
template <class A>
bool has_few_queries(const AttentionSegment& segment) {
  return segment.queries() <= greater(kLanes<A> / (segment.keys < 64 ? 4 : 2), 2);
}

// A query's dot product with each of `count` keys, with the bits that `FewQueries` gives it. Rows
// have whole vectors, and so does `to`.
template <class A>
void dot_with_keys(A* to, const A* query, Rows<const A> keys, int64_t count, int64_t width);

// Where a segment's results go, or those of one part of its keys.
struct Destination {
  const Stack &out, &norms;
  int64_t first_row;
};

template <class A>
class FewQueries {
 public:
  explicit FewQueries(const Attention& args) : args_(args) {}

  // With every head.
  void attend(const AttentionSegment& segment, Interval keys, const Destination& to);

 private:
  // Calls `body(head, turn, its rows, how far ahead to fetch)` for each head of each few keys.
  template <class Body>
  void for_each_turn(const Stack& array, Interval keys, const Body& body);
  void score();
  void weigh(int64_t row, int64_t head);
  void add_values();

  const Attention& args_;
  AttentionSegment segment_;
  Interval keys_;
  // These have a row for each head of each row.
  Block<A> queries_, weights_, recent_, sums_, norms_;
  Block<A> staged_;
};

}  // namespace jagged::cpu
