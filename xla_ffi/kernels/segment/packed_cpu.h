// Narrow rows, several to a vector.
#pragma once

#include <array>

#include "kernels/segment/fold_cpu.h"

namespace jagged::cpu {

// Fewer rows than this are quicker one by one.
inline constexpr int64_t kLeastPackedRows = 4;

template <class T>
JO_SHARED bool width_packs(int64_t width) {
  return width < kLanes<T> && (width & (width - 1)) == 0;
}

// Whether rows are adjacent, and tile a vector.
template <class T>
JO_SHARED bool rows_pack(const RowReader<T>& reader) {
  return !reader.order.data && width_packs<T>(reader.width);
}

// Reducers whose lanes can have seen different rows: those that keep no count of them.
template <class State>
concept Packable =
    !requires(State state) { state.origin; } && !requires(State state) { state.place; };

// A state with `change` applied to each of its vectors, and to the same vectors of `others`.
template <class T, class State, class Change, class... Others>
JO_SHARED State map_vectors(const Change& change, const State& state, const Others&... others) {
  using Vectors = std::array<Vec<T>, sizeof(State) / kVectorBytes>;
  auto vectors = bit_cast<Vectors>(state);
#pragma GCC unroll 4
  for (size_t i = 0; i < vectors.size(); ++i) {
    vectors[i] = change(vectors[i], bit_cast<Vectors>(others)[i]...);
  }
  return bit_cast<State>(vectors);
}

// Merges lanes that hold the same column, so that each has that column's state over all rows.
template <int kDistance, class T, class State>
JO_SHARED void merge_packed_lanes(State& state, int64_t width) {
  if constexpr (kDistance >= 1) {
    if (kDistance < width) return;
    state.merge(map_vectors<T>([](Vec<T> v) { return swap_lanes<kDistance>(v); }, state));
    merge_packed_lanes<kDistance / 2, T>(state, width);
  }
}

// Folds `size` adjacent elements of rows that pack.
template <Packable State, class T, class Load>
JO_SHARED State fold_packed(int64_t size, int64_t width, const Load& load_at) {
  State state;
  int64_t at = 0;
  for (; at + kLanes<T> < size; at += kLanes<T>) state.push(load_at(at));
  const State before = state;
  state.push(load_at(at));
  const auto is_inside = lane_numbers<T>() < constant<Vec<T>>(static_cast<int>(size - at));
  state = map_vectors<T>([&](Vec<T> now, Vec<T> then) { return is_inside ? now : then; }, state,
                         before);
  merge_packed_lanes<kLanes<T> / 2, T>(state, width);
  return state;
}

// Writes `size` adjacent elements of rows that pack, from `value_at(first element)`.
template <class T, class Value>
JO_SHARED void write_packed(T* to, int64_t size, const Value& value_at) {
  if (size < kLanes<T>) return store_first(to, value_at(0), size);
  for (int64_t at = 0; at + kLanes<T> < size; at += kLanes<T>) store(to + at, value_at(at));
  store(to + size - kLanes<T>, value_at(size - kLanes<T>));
}

}  // namespace jagged::cpu
