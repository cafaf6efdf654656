// What the stand-ins for CUB's sorts share. It is built without sanitizers, and so is quick.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "emulator.h"

void emulator::order_by_bits(const void* keys, size_t key_bytes, int count, int first_bit,
                             int end_bit, int* order) {
  const auto digits = [&](int i) {
    uint64_t key = 0;
    memcpy(&key, static_cast<const char*>(keys) + i * key_bytes, key_bytes);
    return key << (64 - end_bit) >> (64 - end_bit + first_bit);
  };
  std::iota(order, order + count, 0);
  std::stable_sort(order, order + count, [&](int a, int b) { return digits(a) < digits(b); });
}
