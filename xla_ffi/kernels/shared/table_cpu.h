// Folds rows with unsorted ids in their own order, into a table with a cell for each segment. For
// narrow rows, or a table that stays in cache, that beats sorting and reading rows out of order.
#pragma once

#include "kernels/shared/passes_cpu.h"

namespace jagged::cpu {

inline int64_t widened_row_bytes(const Matrix& data) {
  return data.width * greater<int64_t>(bytes_of(data.dtype), 4);
}

// Whether a table would beat a sort in reducing rows like those of `data`, if ids are out of order.
bool is_worth_a_table(const Grouping& grouping, const Matrix& data);

// Whether ids are out of order, and a table is also the better way to a row-shaped result.
inline constexpr int kWidestSpreadRow = lesser(kVectorBytes, 32);
bool suits_spreading_table(Pool& pool, const Grouping& grouping, const Matrix& data);

// All of a table but its inner loops, which are compiled for some hundred kinds of cell.
//
// A counted cell that has taken `kPieceRows` rows is set aside, and those are merged pairwise at
// the end, as a sorted segment's pieces are.
class RawTable {
 protected:
  struct CellType {
    int64_t states, state_bytes;
    bool is_counted;
    void (*reset)(void* states, int64_t count);
    void (*merge)(void* states, const void* later, int64_t count);

    int64_t bytes() const { return states * state_bytes; }
  };

  // One task: rows begin:end, for the `size` segments from `first` on.
  struct Stretch {
    struct alignas(kCacheLine) Line {
      char bytes[kCacheLine];
    };
    const CellType& type;
    char* cells;
    uint32_t* counts;
    int64_t begin, end, first, size;
    std::vector<Line> pieces = {};
    std::vector<std::pair<int64_t, size_t>> owners = {};

    void set_aside(int64_t id);
    void merge_pieces();
  };

  RawTable(const Grouping& grouping, int64_t row_bytes, const CellType& type);
  void fold_stretches(Pool& pool, Callback<Stretch&> fold);
  // Merges all parts into the first, and calls `finish` with each range of segments that is done.
  void finish_ranges(Pool& pool, Callback<int64_t, int64_t> finish);
  char* cell(int64_t part, int64_t id) const {
    return cells_.get() + (part * stride_ + id) * type_.bytes();
  }

  const Grouping grouping_;
  const int64_t row_bytes_;
  const CellType type_;
  const int64_t parts_, stride_;
  const std::unique_ptr<char, void (*)(void*)> cells_;
  const Scratch<uint32_t> counts_;
};

template <class State, bool kCounts = true>
class Table : RawTable {
 public:
  Table(const Grouping& grouping, int64_t row_bytes, int64_t states_in_a_cell = 1)
      : RawTable(grouping, row_bytes, {states_in_a_cell, sizeof(State), kCounts, reset, merge}) {}

  // Calls `push(cells, id, row)` for each row that is in a segment. It returns whether it took it.
  template <class Push>
  void fold(Pool& pool, const Push& push) {
    fold_stretches(pool, [&](Stretch& stretch) {
      // Only the lightest loop notices a test of the ids' width.
      if constexpr (kCounts) {
        fold_stretch(stretch, grouping_.array, push);
      } else {
        grouping_.array.visit([&](const auto* ids) { fold_stretch(stretch, ids, push); });
      }
    });
  }

  // Calls `body(segment, count, states)` for every segment. Uncounted cells have a count of 1.
  template <class Body>
  void finish(Pool& pool, const Body& body) {
    finish_ranges(pool, [&](int64_t begin, int64_t end) {
      const Body own = body;
      State* const cells = reinterpret_cast<State*>(cell(0, 0));
      const uint32_t* const counts = counts_.data();
      for (int64_t id = begin, states = type_.states; id < end; ++id) {
        own(id, kCounts ? counts[id] : 1, cells + id * states);
      }
    });
  }

  // After `finish`, writes each narrow row of `out` from `value(its segment's state, row)`, and
  // slack as 0.
  template <class T, class Value>
  void spread(Pool& pool, T* out, int64_t width, const Value& value) const {
    using V = decltype(value(State{}, 0));
    parallel_for(pool, grouping_.rows, grain_for(8 * row_bytes_), [&](int64_t begin, int64_t end) {
      const Value own = value;
      const Index ids = grouping_.array;
      const State* const cells = reinterpret_cast<State*>(cell(0, 0));
      const int64_t segments = grouping_.segments, step = width;
      T *to = out + begin * step, *const stop = out + end * step;
      // Whole vectors run past a row's end, and the next row writes over that.
      for (int64_t row = begin; row < end; ++row, to += step) {
        const int64_t id = ids[row];
        const V result = is_within(id, segments) ? own(cells[id], row) : V{};
        if constexpr (std::is_arithmetic_v<V>) {
          *to = narrow<T>(result);
        } else {
          store_first(to, result, stop - to);
        }
      }
    });
  }

 private:
  static void reset(void* states, int64_t count) {
    std::fill_n(static_cast<State*>(states), count, State{});
  }

  static void merge(void* states, const void* later, int64_t count) {
    for (int64_t i = 0; i < count; ++i) {
      static_cast<State*>(states)[i].merge(static_cast<const State*>(later)[i]);
    }
  }

  // It takes copies, which the compiler knows that no store can change.
  template <class Ids, class Push>
  JO_SHARED static void fold_stretch(Stretch& stretch, const Ids ids, const Push push) {
    constexpr int64_t kCachedBytes = 1 << 20, kAhead = 12;
    char* const cells = stretch.cells;
    uint32_t* const counts = stretch.counts;
    const int64_t first = stretch.first, size = stretch.size, end = stretch.end;
    const int64_t cell_bytes = stretch.type.bytes();
    const int64_t prefetches_until = size * cell_bytes > kCachedBytes ? end - kAhead : 0;
    for (int64_t row = stretch.begin; row < end; ++row) {
      if (__builtin_expect(row < prefetches_until, kCounts)) {
        const int64_t coming = ids[row + kAhead];
        if constexpr (kCounts) prefetch_element(counts, coming, 1);
        for (int64_t at = 0; at < lesser(cell_bytes, 8 * kCacheLine); at += kCacheLine) {
          prefetch_element(cells, coming * cell_bytes + at, 1);
        }
      }
      const int64_t id = ids[row];
      if (!is_within(id - first, size) || !push(reinterpret_cast<State*>(cells), id, row)) continue;
      if (kCounts && __builtin_expect(++counts[id] % kPieceRows == 0, 0)) stretch.set_aside(id);
    }
  }
};

// Reads narrow rows in `kCount` lanes, with whatever follows them.
template <int kCount, class T>
struct NarrowRows {
  const T *data, *end;
  int64_t stride;

  explicit NarrowRows(const Matrix& matrix)
      : data(matrix.as<T>()), end(data + matrix.span()), stride(matrix.stride) {}

  JO_SHARED auto operator[](int64_t row) const {
    if constexpr (kCount == 1) {
      return widen(data[row * stride]);
    } else {
      return load_before<kCount>(data + row * stride, end);
    }
  }
};

}  // namespace jagged::cpu
