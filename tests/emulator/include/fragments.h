// `ldmatrix`, and `mma.sync` of the shape m16n8k16.
#pragma once

#include <cstdint>

namespace emulator {

// Where a lane's element `i` lies in each matrix of a product.
struct Place {
  int row, column;
};

constexpr Place place_in_a(int lane, int i) {
  return {lane / 4 + i / 2 % 2 * 8, lane % 4 * 2 + i % 2 + i / 4 * 8};
}
constexpr Place place_in_b(int lane, int i) { return {lane % 4 * 2 + i % 2 + i / 2 * 8, lane / 4}; }
constexpr Place place_in_sums(int lane, int i) {
  return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2};
}

// In each of the matrices that `ldmatrix` reads. Lane `8 * matrix + row` has named that row.
constexpr Place place_in_loaded(int lane, int i, bool transposed) {
  return transposed ? Place{lane % 4 * 2 + i, lane / 4} : Place{lane / 4, lane % 4 * 2 + i};
}

void load_matrices(uint32_t* to, const void* row, bool transposed);
void multiply(float* sums, const uint32_t* a, const uint32_t* b, bool is_bfloat16);

}  // namespace emulator
