// The emulator's scheduler. A block's threads are fibers, and blocks run one after another. A seed
// fixes the order of blocks, the priority of warps and the order of lanes.
#pragma once

#include <cstddef>

struct uint3 {
  unsigned x, y, z;
};

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;
extern unsigned char* dynamic_shared_bytes;

namespace emulator {

// Runs `thread(closure)` as every thread of the grid. Returns what went wrong, or null.
const char* run_grid(dim3 grid, dim3 block, size_t shared_bytes, void (*thread)(void*),
                     void* closure);

void set_seed(unsigned long long seed);

// Ends the launch with an error. For device code.
[[noreturn]] void fail(const char* problem);

// Waits for the whole block, and returns how many of its threads passed a true `predicate`.
int meet_block(int line, bool predicate);

// Waits until the lanes in `mask` have all come with that mask and that `resolve`. It is then
// called once, with each lane's `slot`. Every warp-wide instruction is made of this.
using Resolve = void (*)(void* const* slots, unsigned mask);
void meet_warp(unsigned mask, void* slot, Resolve resolve);

// The running thread's asynchronous copies.
void start_copy(void* to, const void* data, int bytes);
void commit_copies();
void land_copies(int pending_batches);
void forget_copies();

// Whether a kernel is running, for which this is neither its stack nor dynamic shared memory.
bool is_global(const void* address);

// The stable order of unsigned keys, by some of their bits.
void order_by_bits(const void* keys, size_t key_bytes, int count, int first_bit, int end_bit,
                   int* order);

struct Counts {
  long long launches, sectors, shared_packs, bank_conflicts;
};

void start_counting();
Counts stop_counting();
void count_launches(int launches);
void count_new_block();
void count_shared_pack(const void* address);

}  // namespace emulator
