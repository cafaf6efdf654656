// Counts the differences between the emulator's fragment layouts and CuTe's. The last is planted.
#include <cute/tensor.hpp>

#include "../emulator/include/fragments.h"

using namespace cute;
using emulator::Place;

// CuTe maps (lane, element) to a column-major place.
template <class Layout, class PlaceOf>
int differences(Layout layout, int rows, const PlaceOf& place_of) {
  int count = 0;
  for (int lane = 0; lane < size<0>(layout); ++lane) {
    for (int i = 0; i < size<1>(layout); ++i) {
      const Place place = place_of(lane, i);
      count += layout(lane, i) != place.row + place.column * rows;
    }
  }
  return count;
}

template <class Instruction>
int in_product() {
  using Traits = MMA_Traits<Instruction>;
  const auto in_transposed_b = [](int lane, int i) {
    return Place{emulator::place_in_b(lane, i).column, emulator::place_in_b(lane, i).row};
  };
  return differences(typename Traits::ALayout{}, 16, emulator::place_in_a) +
         differences(typename Traits::BLayout{}, 8, in_transposed_b) +
         differences(typename Traits::CLayout{}, 16, emulator::place_in_sums);
}

// These layouts are of bits.
template <class Instruction>
int in_load(bool transposed) {
  using Traits = Copy_Traits<Instruction>;
  int count = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 8; ++i) {
      const Place place = emulator::place_in_loaded(lane, i % 2, transposed);
      count += typename Traits::DstLayout{}(lane, 16 * i) !=
               typename Traits::SrcLayout{}(i / 2 * 8 + place.row, 16 * place.column);
    }
  }
  return count;
}

int main() {
  printf("%d %d %d %d %d\n", in_product<SM80_16x8x16_F32F16F16F32_TN>(),
         in_product<SM80_16x8x16_F32BF16BF16F32_TN>(), in_load<SM75_U32x4_LDSM_N>(false),
         in_load<SM75_U16x8_LDSM_T>(true), in_load<SM75_U16x8_LDSM_T>(false) > 0);
}
