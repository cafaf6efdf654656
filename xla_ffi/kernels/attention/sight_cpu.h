// The mask, as a panel of queries applies it to a block of keys.
#pragma once

#include "kernels/attention/blocks_cpu.h"

namespace jagged::cpu {

template <class A>
class Sight {
 public:
  Sight(const AttentionSegment& segment, Interval queries, Interval block);

  const Interval queries;
  const Interval keys;    // The part of the block that matters. Scores have a row for each.
  const int64_t columns;  // The queries, rounded up to whole vectors.

  // Gives `value` to the entries of keys that their query does not see.
  void mask(Rows<A> scores, A value) const;

  // sums += the transpose of `heads`, from `first` on, times masked `factors`, over what is seen.
  void add_seen(Rows<A> sums, const Block<A>& heads, int64_t first, int64_t width,
                Rows<const A> factors) const;

 private:
  auto sees(int64_t key, int64_t column) const {
    const A own = static_cast<A>(key);
    return ((load(begins_ + column) <= own) & (own < load(ends_ + column))) |
           (own == load(selves_ + column));
  }

  // All of these count from the first of `keys`.
  Interval masked_[2];
  alignas(kCacheLine) A begins_[kPanel<A>], ends_[kPanel<A>], selves_[kPanel<A>];
};

}  // namespace jagged::cpu
