// The changes of scores.h, as a panel of queries applies them to a block of keys.
#pragma once

#include <vector>

#include "kernels/attention/sight_cpu.h"

namespace jagged::cpu {

// One task's share of the gradient of a bias table.
class BiasSums {
 public:
  BiasSums() = default;
  BiasSums(const BiasTable& table, Interval heads, Interval columns);

  explicit operator bool() const { return !sums_.empty(); }
  double& at(int64_t head, int64_t column) {
    return sums_[(rows_.size() > 1 ? head - rows_.begin : 0) * columns_.size() + column -
                 columns_.begin];
  }
  void add_to(BiasSums& whole) const;
  void write(const BiasTable& to) const;

 private:
  Interval rows_, columns_;
  std::vector<double> sums_;
};

struct BiasGradients {
  BiasSums position, time;
};

template <class A>
class PanelChanges {
 public:
  explicit PanelChanges(const AttentionInputs& args);

  // Comes first. The rest take rows as `sight` has them.
  void meet(const AttentionSegment& segment, int64_t kv_head, const Sight<A>& sight);

  // Caps, and adds the biases.
  void change(Rows<A> scores);
  void drop(Rows<A> weights) const;

  // These two follow `change`. The first takes masked gradients of the changed scores.
  void add_to_tables(Rows<const A> d_scores, BiasGradients& to) const;
  void undo_cap(Rows<A> d_scores) const;

 private:
  using V = Vec<A>;
  using Ints = decltype(V{} < V{});
  using Int = Lane<Ints>;

  // A vector of queries and this many keys pick from one stretch of a table's columns.
  static constexpr int64_t kSquareKeys = 16;

  struct Square {
    int64_t column, key, keys;

    int64_t number() const { return (column * kKeyBlock / kLanes<A> + key) / kSquareKeys; }
  };
  struct Picks {
    Interval columns;
    Ints of_keys[kSquareKeys];  // They count from the first column, and are unset if it is alone.
  };

  template <class Body>
  void for_each_square(const Body& body) const;
  void pick_positions(const Square& square, Picks& picks) const;
  void pick_times(const Square& square, Picks& picks) const;
  void add_bias(const BiasTable& table, const Square& square, const Picks& picks,
                Rows<A> scores) const;
  void add_picked(const BiasTable& table, const Square& square, const Picks& picks,
                  const V* d_scores, BiasSums& to) const;
  void add_diagonals(const Square& square, const V* d_scores, BiasSums& to) const;

  const AttentionInputs& args_;
  const ScoreChanges& changes_;
  int64_t queries_, columns_, first_key_row_;
  Interval keys_;
  // Lanes past the last query repeat it. `steps_` are positions, less the first.
  int64_t first_position_, heads_[kPanel<A>], times_[kPanel<A>], key_times_[kKeyBlock];
  Int steps_[kPanel<A>];
  uint32_t bits_[kPanel<A>], key_bits_[kKeyBlock];
  Scratch<A> slopes_;
  Scratch<Picks> time_picks_;
};

}  // namespace jagged::cpu
