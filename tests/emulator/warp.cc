// Shuffles and votes.
#include "intrinsics.h"

namespace emulator {
namespace {

struct Exchange {
  uint64_t given;
  int source_lane;
  uint64_t taken;
};

// Sets each lane's result to `kResult(own, lanes)`.
template <auto kResult>
uint64_t exchange(unsigned mask, uint64_t given, int source_lane = 0) {
  Exchange own{given, source_lane, 0};
  meet_warp(mask, &own, [](void* const* slots, unsigned mask) {
    Exchange* lanes[32];
    for (int i = 0; i < 32; ++i)
      lanes[i] = mask >> i & 1 ? static_cast<Exchange*>(slots[i]) : nullptr;
    for (Exchange* lane : lanes) {
      if (lane) lane->taken = kResult(*lane, lanes);
    }
  });
  return own.taken;
}

uint64_t of_source(const Exchange& own, Exchange* const* lanes) {
  if (own.source_lane < 0 || own.source_lane >= 32 || !lanes[own.source_lane]) {
    fail("divergent warp: a shuffle reads a lane that is not in its mask");
  }
  return lanes[own.source_lane]->given;
}

uint64_t lanes_holding(uint64_t value, Exchange* const* lanes) {
  unsigned found = 0;
  for (int i = 0; i < 32; ++i) found |= unsigned{lanes[i] && lanes[i]->given == value} << i;
  return found;
}

uint64_t of_vote(const Exchange&, Exchange* const* lanes) { return lanes_holding(1, lanes); }

uint64_t of_match(const Exchange& own, Exchange* const* lanes) {
  return lanes_holding(own.given, lanes);
}

}  // namespace

uint64_t shuffle(unsigned mask, uint64_t bits, int source_lane) {
  return exchange<of_source>(mask, bits, source_lane);
}

unsigned ballot(unsigned mask, bool predicate) { return exchange<of_vote>(mask, predicate); }

unsigned match(unsigned mask, uint64_t bits) { return exchange<of_match>(mask, bits); }

void sync_warp(unsigned mask) {
  meet_warp(mask, nullptr, [](void* const*, unsigned) {});
}

}  // namespace emulator
