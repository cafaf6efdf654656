// How the CPU reads a table's row, a vector at a time, and checks a batch.
#pragma once

#include "kernels/embedding/bags.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {

// Each kind of row has `read(column, count)`: that many values or a whole vector. Lanes past them
// may hold anything. `kBits` is the size of a value in memory.
template <class T>
struct FloatRow {
  using Sum = Accum<T>;
  static constexpr int kBits = 8 * sizeof(T);
  const T* values;

  JO_SHARED FloatRow(const Table&, const char* row) : values(reinterpret_cast<const T*>(row)) {}
  JO_SHARED Vec<T> read(int64_t column, int64_t count) const {
    return load_part(values + column, count);
  }
};

template <int kCodeBits>
struct CodedRow {
  using Sum = float;
  using Codes = Vec<int32_t>;
  static constexpr int kBits = kCodeBits, kBytes = kLanes<float> * kBits / 8;
  const char* codes;
  Vec<float> scale, least;

  JO_SHARED CodedRow(const Table& table, const char* row) : codes(row) {
    if constexpr (kBits == 8) {
      float ends[2];
      memcpy(ends, row + table.width, sizeof ends);
      scale = splat<float>(ends[0]), least = splat<float>(ends[1]);
    } else {
      Float16 ends[4] = {};
      memcpy(ends, row + (table.width >> 1), 2 * sizeof *ends);
      const Vec<float, 4> wide = load<4>(ends);
      scale = splat<float>(wide[0]), least = splat<float>(wide[1]);
    }
  }

  JO_SHARED Vec<float> read(int64_t column, int64_t count) const {
    typename VectorOf<uint8_t, kBytes>::type bytes;
    const char* from = codes + (column >> (kBits == 4));
    if (count >= kLanes<float>) {
      memcpy(&bytes, from, kBytes);
    } else {
      copy_padded<kBytes>(&bytes, from, count >> (kBits == 4));
    }
    return __builtin_convertvector(spread(bytes), Vec<float>) * scale + least;
  }

 private:
  static JO_SHARED Codes spread(auto bytes) {
    if constexpr (kBits == 8) {
#if JO_VECTOR_BYTES == 64
      return Codes(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(bytes)));
#elif defined(__AVX2__)
      return Codes(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(bytes))));
#else
      return __builtin_convertvector(bytes, Codes);
#endif
    } else {
      int32_t words[2] = {};
      memcpy(words, &bytes, kBytes);
      const Codes lanes = lane_numbers<int32_t>();
      const Codes word = lanes < 8 ? splat<int32_t>(words[0]) : splat<int32_t>(words[1]);
      return word >> (lanes % 8 * 4) & 15;
    }
  }
};

// For other strides, and for narrower tables among sums in double.
template <class A>
struct AnyRow {
  using Sum = A;
  static constexpr int kBits = 0;
  const Table& table;
  const char* row;

  __attribute__((noinline)) Vec<A> read(int64_t column, int64_t count) const {
    Vec<A> values{};
    for (int64_t i = 0; i < count && i < kLanes<A>; ++i) {
      values[i] = table.value<A>(row, column + i);
    }
    return values;
  }
};

// Returns `body(std::type_identity<Row>{})` for the table's kind of row.
template <class A, class Body>
auto dispatch_row(const Table& table, const Body& body) {
  using std::type_identity;
  const auto is = [&](Format format) { return table.format == format && table.has_packed_rows(); };
  if constexpr (std::is_same_v<A, double>) {
    if (is(Format::kFloat64)) return body(type_identity<FloatRow<double>>{});
  } else {
    if (is(Format::kFloat32)) return body(type_identity<FloatRow<float>>{});
    if (is(Format::kFloat16)) return body(type_identity<FloatRow<Float16>>{});
    if (is(Format::kBFloat16)) return body(type_identity<FloatRow<BFloat16>>{});
    if (is(Format::kBytes)) return body(type_identity<CodedRow<8>>{});
    if (is(Format::kNibbles)) return body(type_identity<CodedRow<4>>{});
  }
  return body(type_identity<AnyRow<A>>{});
}

// Asks for every line of some bytes, which need not be in any array.
template <Reach kReach = kNear>
JO_SHARED void prefetch_lines(uintptr_t begin, int64_t bytes) {
  prefetch_element<kReach>(reinterpret_cast<const char*>(begin), 0, bytes);
  __builtin_prefetch(reinterpret_cast<const void*>(begin + bytes - 1), 0, kReach);
}

JO_SHARED uintptr_t address_of(const Table& table, int64_t row) {
  return reinterpret_cast<uintptr_t>(table.data) + row * table.stride;
}

void check_offsets(Pool& pool, const Bags& bags);

// Throws for the first bad id. Kernels call it once they have met one.
void check_ids(const Bags& bags);

JO_SHARED bool is_padding(const Bags& bags, int64_t id) { return bags.ignores || id == -1; }

// Calls `body(feature, first, last)` for each feature's share of the bags first:last, which are
// counted through all features.
template <class Body>
void for_features(const Bags& bags, int64_t first, int64_t last, const Body& body) {
  for (int64_t f = first < last ? first / bags.size : 0; first < last; ++f) {
    const int64_t stop = lesser(last, (f + 1) * bags.size);
    body(f, std::exchange(first, stop), stop);
  }
}

}  // namespace jagged::cpu
