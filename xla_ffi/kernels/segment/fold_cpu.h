// The inner loops of the segment kernels: rows folded into reducers that stay in registers.
#pragma once

#include "kernels/segment/ordering_cpu.h"
#include "kernels/segment/reducers.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/streaming.h"

namespace jagged::cpu {

// A row cut into vectors. The last one overlaps its neighbour rather than pass the row's end. A row
// narrower than a vector is read with whatever follows it, and those lanes are never stored.
template <class T>
struct Columns {
  int64_t width;

  JO_SHARED int64_t vectors() const { return ceil_div(width, kLanes<T>); }
  JO_SHARED int64_t start(int64_t vector) const {
    return greater<int64_t>(0, lesser(vector * kLanes<T>, width - kLanes<T>));
  }

  // Writes the row at `to` from `value(vector, its first column)`.
  template <class Value>
  JO_SHARED void write(T* to, const Value& value) const {
    if (width <= kLanes<T>) return store_first(to, value(0, 0), width);
    const int64_t last = vectors() - 1;
    for (int64_t i = 0; i < last; ++i) store(to + i * kLanes<T>, value(i, i * kLanes<T>));
    store(to + width - kLanes<T>, value(last, width - kLanes<T>));
  }
};

// Reads a matrix's rows by position. Other readers combine these, and have the same three methods.
template <class T>
struct RowReader {
  const T* data;
  const T* end;
  int64_t width;
  Index order;  // Without data, positions are rows.

  RowReader(const Matrix& matrix, const Index& order)
      : data(matrix.as<T>()),
        end(data + matrix.rows * matrix.width),
        width(matrix.width),
        order(order) {}

  JO_SHARED const T* row(int64_t position) const {
    return data + (order.data ? order[position] : position) * width;
  }

  template <bool kMayPassEnd = true>
  JO_SHARED Vec<T> read(const T* row, int64_t column) const {
    return kMayPassEnd ? load_before(row + column, end) : load(row + column);
  }

  // Asks for `columns` of a row some way past `position`.
  JO_SHARED void prefetch(int64_t position, int64_t column, int64_t columns) const {
    constexpr int64_t kRowsAhead = 16;
    const int64_t bytes = columns * sizeof(T);
    if (order.data) {
      const int64_t ahead = order[lesser(position + kRowsAhead, order.size - 1)];
      prefetch_element(data, ahead * width + column, bytes);
    } else if (bytes >= kCacheLine) {
      prefetch_element(data, (position + kRowsAhead) * width + column, bytes);
    }
  }

  // Asks for the start of a coming row of `like`, an array of the same shape, if rows are shuffled.
  JO_SHARED void prefetch_row_of(const T* like, int64_t position) const {
    if (!order.data) return;
    const int64_t ahead = order[lesser(position + 8, order.size - 1)];
    prefetch_element(like, ahead * width, lesser<int64_t>(width * sizeof(T), 8 * kCacheLine));
  }
};

// Reverses the order of values when the smallest wins, so that one set of loops serves min and max.
template <class T>
struct RankingReader : RowReader<T> {
  bool largest;

  template <bool kMayPassEnd = true>
  JO_SHARED Vec<T> read(const T* row, int64_t column) const {
    // The bits that `reversed` flips, or none.
    using Bits = decltype(Vec<T>{} < Vec<T>{});
    const Bits flip = bit_cast<Bits>(reversed(Vec<T>{})) & -Lane<Bits>{!largest};
    return bit_cast<Vec<T>>(bit_cast<Bits>(RowReader<T>::template read<kMayPassEnd>(row, column)) ^
                            flip);
  }
};

template <int kBlock, class T, class Reader, class State>
JO_SHARED void fold_block(const Reader& reader, Columns<T> columns, int64_t vector, int64_t begin,
                          int64_t end, State* states) {
  State held[kBlock];
  const int64_t first = vector * kLanes<T>, last = columns.start(vector + kBlock - 1);
  for (int64_t position = begin; position < end; ++position) {
    reader.prefetch(position, first, kBlock * kLanes<T>);
    const auto row = reader.row(position);
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; ++i) {
      const int64_t column = i == kBlock - 1 ? last : first + i * kLanes<T>;
      held[i].push(reader.template read<kBlock == 1>(row, column));
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kBlock; ++i) states[vector + i] = held[i];
}

template <class T, class Reader, class State>
__attribute__((noinline)) void fold_wide(const Reader& shared_reader, Columns<T> columns,
                                         int64_t begin, int64_t end, State* states) {
  const Reader reader = shared_reader;
  // As many reducers as fill half of the sixteen registers.
  constexpr int kWidest = sizeof(State) <= kVectorBytes       ? 8
                          : sizeof(State) <= 2 * kVectorBytes ? 4
                                                              : 2;
  const int64_t vectors = columns.vectors();
  int64_t vector = 0;
  const auto take = [&]<int kBlock>() JO_INLINE {
    for (; vector + kBlock <= vectors; vector += kBlock) {
      fold_block<kBlock>(reader, columns, vector, begin, end, states);
    }
  };
  if constexpr (kWidest >= 8) take.template operator()<8>();
  if constexpr (kWidest >= 4) take.template operator()<4>();
  take.template operator()<2>();
  take.template operator()<1>();
}

// Sets `states`, one for each vector of a row, from positions begin:end.
template <class T, class Reader, class State>
JO_SHARED void fold_rows(const Reader& reader, Columns<T> columns, int64_t begin, int64_t end,
                         State* states) {
  if (columns.width <= kLanes<T>) {
    fold_block<1>(reader, columns, 0, begin, end, states);
  } else {
    fold_wide(reader, columns, begin, end, states);
  }
}

// Writes the rows of `out` at positions begin:end from `value(row of reader, vector, column)`.
template <class T, class Value>
JO_SHARED void write_rows(const RowReader<T>& reader, T* out, int64_t begin, int64_t end,
                          const Value& value) {
  const Columns<T> columns{reader.width};
  // In a large result, rows that are written out of order would each be read from memory first.
  if (reader.order.data && is_whole_lines(out, reader.width * sizeof(T)) &&
      (reader.end - reader.data) * int64_t{sizeof(T)} >= kLeastStreamedBytes) {
    for (int64_t position = begin; position < end; ++position) {
      const T* row = reader.row(position);
      for (int64_t i = 0; i < columns.vectors(); ++i) {
        stream(out + (row - reader.data) + i * kLanes<T>, value(row, i, i * kLanes<T>));
      }
    }
    return;
  }
  for (int64_t position = begin; position < end; ++position) {
    const T* row = reader.row(position);
    reader.prefetch_row_of(out, position);
    columns.write(out + (row - reader.data), [&](int64_t vector, int64_t column)
                                                 JO_INLINE { return value(row, vector, column); });
  }
}

}  // namespace jagged::cpu
