#include "kernels/attention/sight_cpu.h"

namespace jagged::cpu {

template <class A>
Sight<A>::Sight(const AttentionSegment& segment, Interval own_queries, Interval block)
    : queries(own_queries),
      keys(segment.keys_seen_by_any(queries).hull_within(block)),
      columns(whole_vectors<A>(queries.size())) {
  const Interval by_all = segment.keys_seen_by_all(queries) & keys;
  if (by_all.size() == keys.size()) return;
  masked_[0] = {0, by_all.is_empty() ? keys.size() : by_all.begin - keys.begin};
  if (!by_all.is_empty()) masked_[1] = {by_all.end - keys.begin, keys.size()};
  // Numbers that are too large to be exact are far outside the block.
  const Mask mask = segment.mask;
  const int64_t row = segment.row_of(queries.begin);
  int64_t position = segment.position_of_row(row), member = queries.begin - row * segment.group;
  for (A* lanes : {begins_, ends_, selves_}) store(lanes + columns - kLanes<A>, Vec<A>{});
  for (int64_t i = 0; i < queries.size(); ++i) {
    const Interval seen = mask.history_seen_by(position);
    begins_[i] = static_cast<A>(seen.begin - keys.begin);
    ends_[i] = static_cast<A>(seen.end - keys.begin);
    selves_[i] = static_cast<A>(position - keys.begin);
    if (++member == segment.group) member = 0, ++position;
  }
}

template <class A>
void Sight<A>::mask(Rows<A> scores, A value) const {
  for (const Interval part : masked_) {
    for (int64_t column = 0; column < columns; column += kLanes<A>) {
      for (int64_t key = part.begin; key < part.end; ++key) {
        A* at = scores[key] + column;
        store(at, sees(key, column) ? load(at) : splat<A>(value));
      }
    }
  }
}

template <class A>
void Sight<A>::add_seen(Rows<A> sums, const Block<A>& heads, int64_t first, int64_t width,
                        Rows<const A> factors) const {
  if (heads.is_finite(first + masked_[0].begin, first + masked_[0].end) &&
      heads.is_finite(first + masked_[1].begin, first + masked_[1].end)) {
    return multiply_tiles<A>({width, columns, keys.size()}, {heads[first], 1, heads.step},
                             {factors.data, factors.step}, sums, sums);
  }
  // A factor of 0 does not hide NaN or infinity.
  for (int64_t row = 0; row < width; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes<A>) {
      Vec<A> sum{};
      for (int64_t key = 0; key < keys.size(); ++key) {
        const Vec<A> number = sees(key, column) ? splat<A>(heads[first + key][row]) : Vec<A>{};
        sum += number * load(factors[key] + column);
      }
      store(sums[row] + column, sum + load(sums[row] + column));
    }
  }
}

template class Sight<float>;
template class Sight<double>;

}  // namespace jagged::cpu
