#include "kernels/attention/few_queries_cpu.h"

namespace jagged::cpu {
namespace {

// Keys that are read for one head before the next has its turn.
constexpr int64_t kTurn = 16;

// Lane `i` holds terms of key `first + i % kCount`. Every key's terms are added in one order.
template <int kCount, class A>
JO_SHARED Vec<A> partial_dots(const A* query, Rows<const A> keys, int64_t first, int64_t count,
                              int64_t width, int64_t ahead) {
  if (first >= count) return Vec<A>{};
  if constexpr (kCount == 1) {
    Vec<A> sum{};
    const A* key = keys[first];
    for (int64_t at = 0; at < width; at += kLanes<A>) {
      prefetch_element(key + at, ahead, 1);
      sum += load(query + at) * load(key + at);
    }
    return sum;
  } else {
    constexpr int kHalf = kCount / 2;
    const Vec<A> a = partial_dots<kHalf>(query, keys, first, count, width, ahead);
    const Vec<A> b = partial_dots<kHalf>(query, keys, first + kHalf, count, width, ahead);
    const auto is_b = (lane_numbers<Lane<decltype(a < b)>>() & kHalf) != 0;
    return (is_b ? b : a) + swap_lanes<kHalf>(is_b ? a : b);
  }
}

}  // namespace

template <class A>
void dot_with_keys(A* to, const A* query, Rows<const A> keys, int64_t count, int64_t width,
                   int64_t ahead) {
  for (int64_t first = 0; first < count; first += kLanes<A>) {
    store(to + first, partial_dots<kLanes<A>>(query, keys, first, count, width, ahead));
  }
}

template <class A>
Rows<const A> FewQueries<A>::rows_of(const Stack& array, int64_t head, Interval keys) {
  if (array.dtype == kStoredAs<A> && args_.q.dtype == array.dtype && array.width % kLanes<A> == 0) {
    return {array.at<A>(segment_.first_key + keys.begin) + head * array.row_step, array.step};
  }
  staged_.read_as(args_.q.dtype, key_heads(array, segment_, head), keys.begin, keys.size());
  return staged_;
}

template <class A>
void FewQueries<A>::score() {
  const int64_t heads = args_.q.rows, group = segment_.group;
  for (int64_t key = keys_.begin; key < keys_.end; key += kTurn) {
    const Interval turn = keys_ & Interval{key, key + kTurn};
    for (int64_t head = 0; head < args_.k.rows; ++head) {
      const Rows<const A> keys = rows_of(args_.k, head, turn);
      int64_t ahead = keys.data == staged_.data ? 0 : kTurn * keys.step;
      for (int64_t row = 0; row < segment_.rows; ++row) {
        for (int64_t i = row * heads + head * group, end = i + group; i < end; ++i, ahead = 0) {
          dot_with_keys(weights_[i] + key - keys_.begin, queries_[i], keys, turn.size(),
                        queries_.step, ahead);
        }
      }
    }
  }
}

template <class A>
void FewQueries<A>::weigh(int64_t row, int64_t head) {
  using V = Vec<A>;
  const ScoreChanges& changes = args_.changes;
  const int64_t position = segment_.position_of_row(row), count = keys_.size();
  const int64_t first_key_row = segment_.first_key + keys_.begin;
  const QueryFacts facts = changes.of_query(head, segment_.first_row + row, position);
  A *const scores = weights_[row * args_.q.rows + head], *const end =
                                                             scores + whole_vectors<A>(count);
  for (A* at = scores; changes.softcap != 0 && at < end; at += kLanes<A>) {
    store(at, capped(load(at), static_cast<A>(changes.softcap)).score);
  }
  for (int64_t i = 0; changes.has_bias() && i < count; ++i) {
    scores[i] += changes.bias<A>(facts, first_key_row + i, keys_.begin + i);
  }
  if (args_.silu) {
    for (A* at = scores; at < end; at += kLanes<A>) store(at, load(at) * sigmoid(load(at)));
  } else {
    const Intervals seen = segment_.mask.keys_seen_by_any({position, position + 1});
    A* hidden = scores;
    for (const Interval part : {seen.first & keys_, seen.second & keys_}) {
      if (part.is_empty()) continue;
      std::fill(hidden, scores + (part.begin - keys_.begin), lowest<A>());
      hidden = scores + (part.end - keys_.begin);
    }
    std::fill(hidden, end, lowest<A>());
    V peaks = lowest_peak<V>(), totals{};
    for (A* at = scores; at < end; at += kLanes<A>) peaks = load(at) > peaks ? load(at) : peaks;
    A peak = peaks[0];
    for (int lane = 1; lane < kLanes<A>; ++lane) peak = greater(peak, peaks[lane]);
    for (A* at = scores; at < end; at += kLanes<A>) {
      store(at, exponential(load(at) - peak));
      totals += load(at);
    }
    const A total = sum_of_lanes(totals);
    A* norms = norms_[row * args_.q.rows + head];
    norms[0] = peak, norms[1] = total == 0 ? 0 : 1 / total;
  }
  for (int64_t i = 0; changes.dropout && i < count; ++i) {
    scores[i] *=
        changes.keeps(facts, first_key_row + i) ? static_cast<A>(changes.dropout.factor) : 0;
  }
}

// Only keys that are seen are read, so none needs a mask.
template <class A>
void FewQueries<A>::add_values() {
  const int64_t heads = args_.q.rows, group = segment_.group;
  Intervals seen[greater(kLanes<A> / 2, 2)];
  for (int64_t row = 0; row < segment_.rows; ++row) {
    seen[row] = segment_.keys_seen_by_any({row * group, row * group + 1});
  }
  for (int64_t key = keys_.begin; key < keys_.end; key += kTurn) {
    const Interval turn = keys_ & Interval{key, key + kTurn};
    for (int64_t head = 0; head < args_.v.rows; ++head) {
      const Rows<const A> values = rows_of(args_.v, head, turn);
      for (int64_t i = 0; values.data != staged_.data && i < kTurn; ++i) {
        prefetch_element(values.data, (kTurn + i) * values.step, sums_.step * sizeof(A));
      }
      for (int64_t row = 0; row < segment_.rows; ++row) {
        const int64_t first = row * heads + head * group;
        for (const Interval part : {seen[row].first & turn, seen[row].second & turn}) {
          if (part.is_empty()) continue;
          multiply_tiles<A>({group, sums_.step, part.size()},
                            {weights_[first] + part.begin - keys_.begin, weights_.step, 1},
                            {values[part.begin - key], values.step}, sums_.from(first, 0),
                            sums_.from(first, 0));
        }
      }
    }
  }
}

template <class A>
void FewQueries<A>::attend(const AttentionSegment& segment, Interval keys, const Destination& to) {
  const int64_t heads = args_.q.rows, count = segment.rows * heads;
  segment_ = segment, keys_ = keys;
  queries_.read({args_.q, segment.first_row, 0, heads}, 0, count, static_cast<A>(args_.scale));
  weights_.resize(count, keys.size());
  sums_.zero(count, args_.v.width);
  norms_.zero(count, 2);
  score();
  for (int64_t row = 0; row < segment.rows; ++row) {
    for (int64_t head = 0; head < heads; ++head) weigh(row, head);
  }
  add_values();
  for (int64_t i = 0; !args_.silu && i < count; ++i) {
    for (A* at = sums_[i]; at < sums_[i + 1]; at += kLanes<A>) store(at, load(at) * norms_[i][1]);
  }
  sums_.write({to.out, to.first_row, 0, heads}, 0, count);
  norms_.write({to.norms, to.first_row, 0, heads}, 0, count);
}

template class FewQueries<float>;
template class FewQueries<double>;
template void dot_with_keys(float*, const float*, Rows<const float>, int64_t, int64_t, int64_t);
template void dot_with_keys(double*, const double*, Rows<const double>, int64_t, int64_t, int64_t);

}  // namespace jagged::cpu
