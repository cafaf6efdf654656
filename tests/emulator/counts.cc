// Counts what stands in for time: launches, sectors of global memory, and bank conflicts.
#include <cstdint>
#include <map>
#include <unordered_set>

#include "emulator.h"

namespace emulator {
namespace {

bool is_counting = false;
Counts counts;

// A block's cache would serve its later uses of a sector, so each is counted once for the block.
std::unordered_set<uintptr_t> sectors;
// The banks that each access to shared memory has taken so far, and each thread's accesses.
std::map<std::pair<unsigned, int>, unsigned> banks_taken;
int accesses[1024];

extern "C" const char __ehdr_start, _end;

void touch(uintptr_t address, size_t bytes, bool is_written) {
  const auto* pointer = reinterpret_cast<const char*>(address);
  // Static shared memory lies in this library itself.
  if (!is_global(pointer) || (pointer >= &__ehdr_start && pointer < &_end)) return;
  for (uintptr_t sector = address / 32; sector <= (address + bytes - 1) / 32; ++sector) {
    counts.sectors += sectors.insert(2 * sector + is_written).second;
  }
}

}  // namespace

void start_counting() {
  counts = {};
  is_counting = true;
}

Counts stop_counting() {
  is_counting = false;
  return counts;
}

void count_launches(int launches) { counts.launches += launches; }

void count_new_block() {
  if (!is_counting) return;
  sectors.clear();
  banks_taken.clear();
  std::fill_n(accesses, blockDim.x, 0);
}

// Eight lanes make such an access together, and have to cover all banks between them.
void count_shared_pack(const void* address) {
  if (!is_counting) return;
  unsigned& taken = banks_taken[{threadIdx.x / 8, accesses[threadIdx.x]++}];
  const unsigned banks = 1u << reinterpret_cast<uintptr_t>(address) / 16 % 8;
  counts.bank_conflicts += (taken & banks) != 0;
  ++counts.shared_packs;
  taken |= banks;
}

}  // namespace emulator

// The linker sends AddressSanitizer's check of each access through these.
#define COUNTED(name, is_written, bytes)                                        \
  extern "C" void __real___asan_##name(uintptr_t, size_t);                      \
  extern "C" void __wrap___asan_##name(uintptr_t address, size_t given_bytes) { \
    if (emulator::is_counting) emulator::touch(address, bytes, is_written);     \
    __real___asan_##name(address, given_bytes);                                 \
  }
#define COUNTED_BOTH(size, bytes) \
  COUNTED(load##size, false, bytes) COUNTED(store##size, true, bytes)
COUNTED_BOTH(1, 1)
COUNTED_BOTH(2, 2)
COUNTED_BOTH(4, 4)
COUNTED_BOTH(8, 8)
COUNTED_BOTH(16, 16)
COUNTED_BOTH(N, given_bytes)
