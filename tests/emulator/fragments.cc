#include "fragments.h"

#include "emulator.h"
#include "runtime/half.h"

namespace emulator {
namespace {

struct Load {
  uint32_t* to;
  const uint16_t* row;
};

template <bool kTransposed>
void resolve_load(void* const* slots, unsigned) {
  const auto of = [&](int lane) { return static_cast<const Load*>(slots[lane]); };
  for (int lane = 0; lane < 32; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int i) -> uint32_t {
        const auto [row, column] = place_in_loaded(lane, i, kTransposed);
        return of(8 * matrix + row)->row[column];
      };
      of(lane)->to[matrix] = element(0) | element(1) << 16;
    }
  }
}

struct Operands {
  float* sums;
  const uint32_t *a, *b;
};

template <class T>
void resolve_product(void* const* slots, unsigned) {
  const auto of = [&](int lane) { return static_cast<const Operands*>(slots[lane]); };
  const auto element = [](const uint32_t* pairs, int i) {
    return jagged::widen(T{static_cast<uint16_t>(pairs[i / 2] >> i % 2 * 16)});
  };
  float a[16][16], b[16][8], products[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      a[place_in_a(lane, i).row][place_in_a(lane, i).column] = element(of(lane)->a, i);
      if (i < 4) b[place_in_b(lane, i).row][place_in_b(lane, i).column] = element(of(lane)->b, i);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int j = 0; j < 8; ++j) products[row][j] += a[row][k] * b[k][j];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      of(lane)->sums[i] += products[place_in_sums(lane, i).row][place_in_sums(lane, i).column];
    }
  }
}

}  // namespace

void load_matrices(uint32_t* to, const void* row, bool transposed) {
  uint16_t numbers[8];
  memcpy(numbers, row, sizeof numbers);
  Load own{to, numbers};
  meet_warp(~0u, &own, transposed ? resolve_load<true> : resolve_load<false>);
}

void multiply(float* sums, const uint32_t* a, const uint32_t* b, bool is_bfloat16) {
  Operands own{sums, a, b};
  meet_warp(~0u, &own,
            is_bfloat16 ? resolve_product<jagged::BFloat16> : resolve_product<jagged::Float16>);
}

}  // namespace emulator
