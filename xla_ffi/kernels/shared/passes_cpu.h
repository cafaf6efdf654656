// Spreads the work on an ordering's segments over threads, evenly under any skew.
//
// Short segments are handed out in runs. A long one is cut into pieces, counted from its own start,
// whose states are merged pairwise. So one giant segment uses every thread, rounding error grows
// with the logarithm of its length, and no result depends on the number of threads.
#pragma once

#include "kernels/shared/tiny_cpu.h"

namespace jagged::cpu {

// 512 float32 additions lose at most 3e-5 of the sum of magnitudes.
inline constexpr int64_t kPieceRows = 512;

// Positions begin:end of `segment`. A long segment's pieces have consecutive slots, from `first`.
struct Piece {
  int64_t segment, begin, end, slot, first;
};

struct LongSegment {
  int64_t segment, rows, first, pieces;
};

// One computation over the segments. Several can share a sweep, while the rows are in cache.
class Pass {
 public:
  virtual ~Pass() = default;
  virtual void reserve(int64_t slots) = 0;
  // Does everything for segments first:last, skipping long ones.
  virtual void run_short(int64_t first, int64_t last) = 0;
  virtual void fold(const Piece& piece) = 0;
  virtual void merge(const LongSegment& segment) = 0;
  virtual bool writes_rows() const = 0;
  virtual void spread(const Piece& piece) = 0;
};

using Passes = std::vector<std::unique_ptr<Pass>>;

// `row_bytes` is the cost of a row, and sets the size of a task.
void run_passes(Pool& pool, const Ordering& ordering, int64_t row_bytes, const Passes& passes);

inline void run_pass(Pool& pool, const Ordering& ordering, int64_t row_bytes,
                     std::unique_ptr<Pass> pass) {
  Passes passes;
  passes.push_back(std::move(pass));
  run_passes(pool, ordering, row_bytes, passes);
}

// The usual pass. `Body` has a reducer type `State`, of which a row takes `vectors()`, and:
//   fold(begin, end, states)        sets the states from those positions;
//   finish(segment, count, states)  writes the segment's result, or readies the states for
//   spread(begin, end, states)      which, if there is one, writes the rows of a row-shaped result.
// It may also have quicker ways to the same bits for tiny segments:
//   run_tiny(offsets, first, last)  returns where it stopped;
//   across(tiny segments)           is for a `reader` of one column, unless not `goes_across()`.
template <class Body>
class FoldPass final : public Pass {
  using State = typename Body::State;
  static constexpr bool kWritesRows = requires { &Body::spread; };

 public:
  FoldPass(const Ordering& ordering, const Body& body)
      : offsets_(ordering.offsets), body_(body), vectors_(body.vectors()) {}

  void reserve(int64_t slots) override { slots_ = Scratch<State>(slots * vectors_); }

  void run_short(int64_t first, int64_t last) override {
    const Scratch<State> states(vectors_);
    if constexpr (requires { &Body::across; }) {
      bool is_offered = true;
      if constexpr (requires { &Body::goes_across; }) is_offered = body_.goes_across();
      if (is_offered) {
        first = run_across(
            offsets_, body_.reader, first, last, [&](const auto& tiny) { body_.across(tiny); },
            [&](int64_t segment) { run_each(segment, segment + 1, states.data(), false); });
      }
    }
    run_each(first, last, states.data(), are_mostly_tiny(offsets_, first, last));
  }

  void fold(const Piece& piece) override { body_.fold(piece.begin, piece.end, slot(piece.slot)); }

  void merge(const LongSegment& segment) override {
    for (int64_t step = 1; step < segment.pieces; step *= 2) {
      for (int64_t piece = 0; piece + step < segment.pieces; piece += 2 * step) {
        State* states = slot(segment.first + piece);
        for (int64_t i = 0; i < vectors_; ++i) states[i].merge(states[step * vectors_ + i]);
      }
    }
    body_.finish(segment.segment, segment.rows, slot(segment.first));
  }

  bool writes_rows() const override { return kWritesRows; }

  void spread([[maybe_unused]] const Piece& piece) override {
    if constexpr (kWritesRows) body_.spread(piece.begin, piece.end, slot(piece.first));
  }

 private:
  __attribute__((noinline)) void run_each(int64_t first, int64_t last, State* states,
                                          [[maybe_unused]] bool mostly_tiny) const {
    const Body body = body_;  // Local copies, which the compiler knows that no store can change.
    const Index offsets = offsets_;
    for (int64_t segment = first; segment < last; ++segment) {
      if constexpr (requires { &Body::run_tiny; }) {
        if (mostly_tiny && (segment = body.run_tiny(offsets, segment, last)) == last) break;
      }
      const int64_t begin = offsets[segment], end = offsets[segment + 1];
      if (end - begin > kPieceRows) continue;
      if (begin < end) body.fold(begin, end, states);
      body.finish(segment, end - begin, states);
      if constexpr (kWritesRows) body.spread(begin, end, states);
    }
  }

  State* slot(int64_t number) const { return &slots_[number * vectors_]; }

  const Index offsets_;
  const Body body_;
  const int64_t vectors_;
  Scratch<State> slots_;
};

template <class Body>
std::unique_ptr<Pass> fold_pass(const Ordering& ordering, const Body& body) {
  return std::make_unique<FoldPass<Body>>(ordering, body);
}

}  // namespace jagged::cpu
