// Tiles in shared memory, and how a block finds its own among the segments.
#pragma once

#include "runtime/cuda/kernel.cuh"

namespace jagged::cuda {

// Cuts each segment into tiles of `side` items, where a row has `per_row` items, and numbers them
// without a scan: segment `s` starts at slot `its first item / side + s`. That leaves up to one
// slot a segment unused, and every segment, even an empty one, has a slot.
struct Schedule {
  Index offsets;  // Valid ones.
  int64_t side, per_row = 1;

  struct Place {
    int64_t segment, tile;  // In an unused slot, the tile is past the end or the segment is -1.
  };

  int64_t slots(int64_t rows) const { return rows * per_row / side + offsets.size - 1; }

  JO_DEVICE Place locate(int64_t slot) const {
    int64_t low = -1, high = lesser(slot, offsets.size - 2);
    while (low < high) {
      const int64_t middle = (low + high + 1) >> 1;
      if (offsets[middle] * per_row < (slot - middle + 1) * side) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return {low, low < 0 ? 0 : slot - low - offsets[low] * per_row / side};
  }
};

// The padding of each row spreads a column over the banks.
template <class T, int kRowCount, int kColumnCount>
struct alignas(32) Tile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kStep = kColumns + kPackSize<T>;

  T elements[kRows * kStep];

  JO_DEVICE T* operator[](int row) { return elements + row * kStep; }
  JO_DEVICE const T* operator[](int row) const { return elements + row * kStep; }
};

// The part of an array in global memory that a tile covers. `row_at(i)` is the address of row `i`.
template <class RowAt>
struct Window {
  RowAt row_at;
  int rows, columns;
  bool packed;  // Whether the rows consist of whole, aligned packs.
};

template <class T>
struct EvenRows {
  T* first;
  int64_t step;

  JO_DEVICE T* operator()(int row) const { return first + row * step; }
};

template <class T>
JO_DEVICE Window<EvenRows<T>> window_of(T* first, int64_t step, int rows, int columns) {
  return {{first, step}, rows, columns, step % kPackSize<T> == 0};
}

// A block's copy of a window, on its way to a tile. Held in registers, it loads during other work.
template <class T, int kRows, int kColumns>
class Fetched {
 public:
  template <class RowAt>
  JO_DEVICE void fetch(const Window<RowAt>& from) {
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const bool inside = from.packed && row(i) < from.rows && column() < from.columns;
      words_[i] =
          inside ? *reinterpret_cast<const uint4*>(from.row_at(row(i)) + column()) : uint4{};
    }
  }

  // What lies outside the window becomes 0. A window that is not packed is only read now.
  template <class RowAt>
  JO_DEVICE void put(const Window<RowAt>& from, Tile<T, kRows, kColumns>& tile) const {
    if (from.packed) {
      JO_UNROLL
      for (int i = 0; i < kCount; ++i)
        *reinterpret_cast<uint4*>(tile[row(i)] + column()) = words_[i];
      return;
    }
    const int at = threadIdx.x % kColumns;
    JO_NO_UNROLL
    for (int i = threadIdx.x / kColumns; i < kRows; i += kBlockThreads / kColumns) {
      tile[i][at] = i < from.rows && at < from.columns ? from.row_at(i)[at] : T{};
    }
  }

 private:
  static constexpr int kPack = kPackSize<T>, kAcross = kColumns / kPack;
  static constexpr int kDown = kBlockThreads / kAcross, kCount = kRows / kDown;
  static_assert(kAcross * kDown == kBlockThreads && kCount * kDown == kRows);

  static JO_DEVICE int row(int i) { return threadIdx.x / kAcross + i * kDown; }
  static JO_DEVICE int column() { return threadIdx.x % kAcross * kPack; }

  uint4 words_[kCount];
};

template <class T, int kRows, int kColumns, class RowAt>
JO_DEVICE void write_tile(const Window<RowAt>& to, const Tile<T, kRows, kColumns>& tile) {
  constexpr int kPack = kPackSize<T>, kAcross = kColumns / kPack;
  const int column = threadIdx.x % kAcross * kPack;
  if (column >= to.columns) return;
  JO_NO_UNROLL
  for (int row = threadIdx.x / kAcross; row < to.rows; row += kBlockThreads / kAcross) {
    T* target = to.row_at(row) + column;
    if (to.packed) {
      store(target, load<kPack>(tile[row] + column));
      continue;
    }
    JO_NO_UNROLL
    for (int j = 0; j < kPack && column + j < to.columns; ++j) target[j] = tile[row][column + j];
  }
}

}  // namespace jagged::cuda
