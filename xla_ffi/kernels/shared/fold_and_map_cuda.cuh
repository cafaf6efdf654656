// Reduces each segment, keeps the states, and applies them to the segment's rows.
//
// A `Rule` has `prepare(state, segment, column)` and `apply(state, value)`.
#pragma once

#include "kernels/shared/fold_cuda.cuh"
#include "kernels/shared/map_cuda.cuh"

namespace jagged::cuda {

template <class T, class State, class Rule>
struct KeptStates {
  static constexpr int kResidentBlocks = sizeof(T) < 4 || sizeof(State) > 4 * sizeof(T) ? 3 : 4;
  State* states;
  int64_t width;
  Rule rule;

  template <int kCount>
  JO_DEVICE void write(int64_t segment, int64_t column, int64_t count,
                       const States<State, kCount>& folded) const {
    if (count == 0) return;
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      State state = folded[i];
      rule.prepare(state, segment, column + i);
      states[segment * width + column + i] = state;
    }
  }

  template <int kCount, class Values>
  JO_DEVICE Pack<T, kCount> apply(int64_t segment, int64_t column, const Values& values) const {
    // States are aligned as rows are, so they come in wide loads too.
    constexpr int kNumbers = sizeof(State) / sizeof(Accum<T>), kAtOnce = lesser(kCount, 2);
    const auto* numbers = reinterpret_cast<const Accum<T>*>(states + segment * width + column);
    Pack<T, kCount> result;
    JO_UNROLL
    for (int first = 0; first < kCount; first += kAtOnce) {
      const auto kept =
          bit_cast<States<State, kAtOnce>>(load<kAtOnce * kNumbers>(numbers + first * kNumbers));
      JO_UNROLL
      for (int i = 0; i < kAtOnce; ++i)
        result.set(first + i, rule.apply(kept[i], values[first + i]));
    }
    return result;
  }
};

template <class T, class State, class Reader, class Rule>
void fold_and_map(Stream& stream, const Grouping& grouping, const Reader& reader, const Rule& rule,
                  const Matrix& out) {
  const RowSegments segments = RowSegments::checked(stream, grouping);
  const KeptStates<T, State, Rule> kept{stream.scratch<State>(grouping.segments * out.width),
                                        out.width, rule};
  reduce_segments<State>(stream, group(stream, segments), reader, kept, out.width);
  map_rows<T>(stream, segments, reader, kept, out);
}

}  // namespace jagged::cuda
