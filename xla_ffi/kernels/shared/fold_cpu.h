// The vectorised inner loops of the CPU's segmented reductions. For each column d,
//
//   state[d] = fold of data[order[p], d] over the positions p in begin:end
//
// SIMD lanes run along the columns, and a block of reducers stays in registers while the rows
// stream past. These loops run on one thread; passes_cpu.h divides the segments among threads.
#pragma once

#include <array>
#include <bit>

#include "kernels/shared/ordering_cpu.h"
#include "kernels/shared/reducers.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/streaming.h"

namespace jagged {

template <class V>
  requires(!std::is_arithmetic_v<V> && std::is_same_v<Lane<V>, float>)
struct Doubles<V> {
  static constexpr int kParts = 2, kEach = cpu::kLanesOf<V> / kParts;
  using Part = cpu::Vec<double, kEach>;

  JO_HOST_DEVICE static Part part(V x, int number) {
    const auto half = bit_cast<std::array<cpu::Vec<float, kEach>, kParts>>(x)[number];
    // Intrinsics are used because GCC would convert each half of the vector separately.
#if JO_VECTOR_BYTES == 64
    if constexpr (kEach == 8) return _mm512_maskz_cvtps_pd(0xff, half);
#endif
#ifdef __AVX2__
    if constexpr (kEach == 4) return _mm256_cvtps_pd(half);
#endif
    return __builtin_convertvector(half, Part);
  }

  JO_HOST_DEVICE static V joined(Part low, Part high) {
    using Half = cpu::Vec<float, kEach>;
    const Half first = __builtin_convertvector(low, Half),
               second = __builtin_convertvector(high, Half);
    return [&]<size_t... kLane>(std::index_sequence<kLane...>) JO_INLINE {
      return V{first[kLane]..., second[kLane]...};
    }(std::make_index_sequence<kEach>());
  }
};

}  // namespace jagged

namespace jagged::cpu {

// Splits a row into vectors. The last vector overlaps the one before it instead of passing the
// row's end. A row narrower than a vector is read together with whatever follows it in memory, and
// those extra lanes are never stored.
template <class T>
struct Columns {
  int64_t width;

  JO_HOST_DEVICE int64_t vectors() const { return ceil_div(width, kLanes<T>); }
  JO_HOST_DEVICE int64_t start(int64_t vector) const {
    return max<int64_t>(0, min(vector * kLanes<T>, width - kLanes<T>));
  }

  // Writes the row at `to`, calling `value(vector's number, its first column)` for each vector.
  template <class Value>
  JO_HOST_DEVICE void write(T* to, const Value& value) const {
    if (width <= kLanes<T>) return store_first(to, value(0, 0), width);
    const int64_t last = vectors() - 1;
    for (int64_t i = 0; i < last; ++i) store(to + i * kLanes<T>, value(i, i * kLanes<T>));
    store(to + width - kLanes<T>, value(last, width - kLanes<T>));
  }
};

// Reads the row data[order[position]]. Other readers build on this one, and offer the same `row`,
// `read` and `prefetch`.
template <class T>
struct RowReader {
  using Element = T;
  const T* data;
  const T* end;
  int64_t width, stride;
  Index order;  // If it has no data, a position is its row's number.

  RowReader(const Matrix& matrix, const Index& order)
      : data(matrix.as<T>()),
        end(data + matrix.span()),
        width(matrix.width),
        stride(matrix.stride),
        order(order) {}

  JO_HOST_DEVICE int64_t number(int64_t position) const {
    return order.data ? order[position] : position;
  }
  JO_HOST_DEVICE const T* at(int64_t number, int64_t column = 0) const {
    return data + number * stride + column;
  }
  JO_HOST_DEVICE const T* row(int64_t position) const { return at(number(position)); }

  // Reads `kCount` columns as a vector, or as a scalar if `kCount` is 1.
  template <bool kMayPassEnd = true, int kCount = kLanes<T>>
  JO_HOST_DEVICE auto read(const T* row, int64_t column) const {
    if constexpr (kCount == 1) {
      return widen(row[column]);
    } else {
      return kMayPassEnd ? load_before<kCount>(row + column, end) : load<kCount>(row + column);
    }
  }

  // Prefetches `columns` of the row that comes some positions after `position`.
  JO_HOST_DEVICE void prefetch(int64_t position, int64_t column, int64_t columns) const {
    constexpr int64_t kRowsAhead = 16;
    const int64_t bytes = columns * sizeof(T);
    if (order.data) {
      // Short rows need more ids to keep as many lines on the way.
      const int64_t distance = kRowsAhead * (bytes <= 2 * kCacheLine   ? 3
                                             : bytes <= 4 * kCacheLine ? 2
                                                                       : 1);
      const int64_t ahead = order[min(position + distance, order.size - 1)];
      prefetch_element(data, ahead * stride + column, bytes);
    } else if (bytes >= kCacheLine) {
      prefetch_element(data, (position + kRowsAhead) * stride + column, bytes);
    }
  }

  // If rows are permuted, prefetches the start of an upcoming row of `like`, a matrix of the same
  // width.
  JO_HOST_DEVICE void prefetch_row_of(const T* like, int64_t like_stride, int64_t position) const {
    if (!order.data) return;
    const int64_t ahead = order[min(position + 8, order.size - 1)];
    prefetch_element(like, ahead * like_stride, min<int64_t>(width * sizeof(T), 8 * kCacheLine));
  }
};

// Reverses the order of the values for a minimum, so that the loops for max serve min too.
template <class T>
struct RankingReader : RowReader<T> {
  bool largest;

  JO_HOST_DEVICE Vec<T> ranked(Vec<T> x) const {
    // A mask of the bits that `reversed` flips, or 0 for a maximum.
    using Bits = decltype(Vec<T>{} < Vec<T>{});
    const Bits flip = bit_cast<Bits>(reversed(Vec<T>{})) & -Lane<Bits>{!largest};
    return bit_cast<Vec<T>>(bit_cast<Bits>(x) ^ flip);
  }

  template <bool kMayPassEnd = true>
  JO_HOST_DEVICE Vec<T> read(const T* row, int64_t column) const {
    return ranked(RowReader<T>::template read<kMayPassEnd>(row, column));
  }
};

template <int kBlock, class T, class Reader, class State>
JO_HOST_DEVICE void fold_block(const Reader& reader, Columns<T> columns, int64_t vector,
                               int64_t begin, int64_t end, State* states, bool resumes = false) {
  State held[kBlock];
  if (resumes) {
#pragma GCC unroll 8
    for (int i = 0; i < kBlock; ++i) held[i] = states[vector + i];
  }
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
  // Use as many reducers at once as fill half of the sixteen vector registers.
  constexpr int kWidest = sizeof(State) <= kVectorBytes       ? 8
                          : sizeof(State) <= 2 * kVectorBytes ? 4
                                                              : 2;
  const int64_t vectors = columns.vectors();
  // Rows that need several blocks of reducers are processed in bands of a few rows, so that memory
  // is still read nearly in order.
  constexpr int64_t kBandRows = 8;
  const bool is_one_block = vectors <= kWidest && std::has_single_bit<uint64_t>(vectors);
  const int64_t band = is_one_block ? end - begin : kBandRows;
  int64_t top = begin;
  do {
    const int64_t bottom = min(top + band, end);
    int64_t vector = 0;
    const auto take = [&]<int kBlock>() JO_INLINE {
      for (; vector + kBlock <= vectors; vector += kBlock) {
        fold_block<kBlock>(reader, columns, vector, top, bottom, states, top > begin);
      }
    };
    if constexpr (kWidest >= 8) take.template operator()<8>();
    if constexpr (kWidest >= 4) take.template operator()<4>();
    take.template operator()<2>();
    take.template operator()<1>();
    top = bottom;
  } while (top < end);
}

// Folds positions begin:end into `states`, which has one reducer for each vector of a row.
template <class T, class Reader, class State>
JO_HOST_DEVICE void fold_rows(const Reader& reader, Columns<T> columns, int64_t begin, int64_t end,
                              State* states) {
  if (columns.width <= kLanes<T>) {
    fold_block<1>(reader, columns, 0, begin, end, states);
  } else {
    fold_wide(reader, columns, begin, end, states);
  }
}

// Writes the rows of `out` at positions begin:end, calling `value(reader's row, vector's number,
// its first column)` for each vector.
template <class T, class Reader, class Value>
JO_HOST_DEVICE void write_rows(const Reader& reader, T* out, int64_t begin, int64_t end,
                               const Value& value) {
  const int64_t width = reader.width;
  const Columns<T> columns{width};
  // Scattered rows of a large result use non-temporal stores, as an ordinary store would first read
  // each cache line from memory.
  if (reader.order.data && is_whole_lines(out, width * sizeof(T)) &&
      reader.order.size * width * int64_t{sizeof(T)} >= kMinStreamedBytes) {
    for (int64_t position = begin; position < end; ++position) {
      const int64_t number = reader.number(position);
      const auto row = reader.at(number);
      for (int64_t i = 0; i < columns.vectors(); ++i) {
        stream(out + number * width + i * kLanes<T>, value(row, i, i * kLanes<T>));
      }
    }
    return;
  }
  for (int64_t position = begin; position < end; ++position) {
    const int64_t number = reader.number(position);
    const auto row = reader.at(number);
    reader.prefetch_row_of(out, width, position);
    columns.write(out + number * width, [&](int64_t vector, int64_t column)
                                            JO_INLINE { return value(row, vector, column); });
  }
}

}  // namespace jagged::cpu
