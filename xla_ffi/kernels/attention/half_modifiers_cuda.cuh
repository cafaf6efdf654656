// The soft cap, biases and dropout of the half-precision kernels, applied to scores in registers.
#pragma once

#include "kernels/attention/halves_cuda.cuh"
#include "kernels/attention/table_gradients_cuda.cuh"
#include "runtime/cuda/rematerialize.cuh"

namespace jagged::cuda {

struct ModifiedScore {
  float score, slope = 1;  // The slope is that of the cap.
  bool is_kept = true;
};

// Modifies a thread's scores in one tile. Its rows are queries if `kOfQueries`, and otherwise keys.
template <bool kOfQueries>
class TileModifiers {
 public:
  JO_DEVICE TileModifiers(const AttentionInputs& args, const HeadLines& lines, int first_row,
                          int first_column)
      : args_(args), lines_(lines), first_column_(first_column) {
    JO_UNROLL
    for (int side = 0; side < 2; ++side) {
      rows_[side] = line<kOfQueries>(first_row + Scores<Float16>::row(2 * side));
    }
  }

  // Calls `body(i, score)` for each of the thread's dot products, a column at a time.
  template <class T, class Body>
  JO_DEVICE void apply(Scores<T>& products, const Body& body) {
    JO_UNROLL
    for (int column = 0; column < products.kCount / 2; ++column) {
      const int upper = column / 2 * 4 + column % 2, lower = upper + 2;
      const auto scale = static_cast<float>(args_.scale);
      ModifiedScore scores[] = {{scaled_score(products[upper], scale)},
                                {scaled_score(products[lower], scale)}};
      modify(scores, line<!kOfQueries>(first_column_ + products.column(upper)));
      body(upper, scores[0]);
      body(lower, scores[1]);
    }
  }

 private:
  struct Line {
    int64_t time;
    int head, position;
    uint32_t bits;
  };

  JO_DEVICE void modify(ModifiedScore (&scores)[2], const Line& column) {
    const ScoreModifiers& given = args_.modifiers;
    const auto on_both_sides = [&](const auto& body) {
      JO_UNROLL
      for (int side = 0; side < 2; ++side) {
        body(side, kOfQueries ? rows_[side] : column, kOfQueries ? column : rows_[side]);
      }
    };
    if (given.softcap != 0) {
      on_both_sides([&](int side, const Line&, const Line&) {
        const auto capped = soft_cap(scores[side].score, static_cast<float>(given.softcap));
        scores[side] = {capped.score, capped.slope};
      });
    }
    if (given.position) {
      on_both_sides([&](int side, const Line& query, const Line& key) {
        add(scores[side], given.position, query,
            given.position.column(key.position - query.position));
      });
    }
    if (given.time) {
      on_both_sides([&](int side, const Line& query, const Line& key) {
        add(scores[side], given.time, query,
            buckets_[side % kBuckets].of(given.time, query.time, key.time));
      });
    }
    if (given.dropout) {
      on_both_sides([&](int side, const Line& query, const Line& key) {
        scores[side].is_kept = given.dropout.keeps(query.bits, key.bits);
      });
    }
  }

  // A line past the segment's end is masked, and stands for the last one so that reads are safe.
  template <bool kIsQuery>
  JO_DEVICE Line line(int number) const {
    const ScoreModifiers& given = args_.modifiers;
    if constexpr (kIsQuery) {
      const QueryInfo info = lines_.query(given, min(number, lines_.queries - 1));
      return {info.time, static_cast<int>(info.head), static_cast<int>(info.position), info.bits};
    } else {
      const int key = min(number, lines_.keys - 1);
      return {given.time ? rematerialize(given.time.of_keys)[lines_.first_key + key] : 0, 0, key,
              given.dropout ? given.dropout.of_key(lines_.first_key + key) : 0};
    }
  }

  // The sum is never fused with the cap's product, so that every pass rounds it alike.
  static JO_DEVICE void add(ModifiedScore& to, const BiasTable& table, const Line& query,
                            int column) {
    const auto* biases = follow<const float>(kOfQueries ? table.data : rematerialize(table.data));
    to.score = __fadd_rn(to.score, biases[table.entry(query.head, column)]);
  }

  // The pass over keys has no registers left for a bucket for each row.
  static constexpr int kBuckets = kOfQueries ? 2 : 1;

  const AttentionInputs& args_;
  const HeadLines& lines_;
  int first_column_;
  Line rows_[2];
  TimeBucket buckets_[kBuckets];
};

}  // namespace jagged::cuda
