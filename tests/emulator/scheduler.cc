#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <string>

#include "emulator.h"
#include "fiber.h"
#include "runtime/cpu/float_mode.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;
unsigned char* dynamic_shared_bytes;

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024, kLanes = 32;
// The odd part keeps the stacks' tops from sharing cache sets.
constexpr size_t kStackBytes = (128 << 10) + 448;

struct Warp {
  unsigned ready, meeting;
  int first_lane;
  bool descends;
  unsigned masks[kLanes];
  Resolve resolves[kLanes];
  void* slots[kLanes];

  int next_lane() const {
    const unsigned turned = std::rotr(ready, first_lane);
    return (first_lane + (descends ? 31 - std::countl_zero(turned) : std::countr_zero(turned))) %
           kLanes;
  }
};

unsigned long long seed_from_environment() {
  const char* text = getenv("JAGGED_OPS_EMULATOR_SEED");
  return text ? strtoull(text, nullptr, 10) : 0;
}

std::mutex mutex;
std::mt19937_64 random(seed_from_environment());
thread_local std::string problem_of_launch;

// The running block. A warp runs for as long as it can before the next in `order` gets a turn:
// races show when one warp is far ahead of another, which an even mix would rarely bring about.
struct Block {
  void (*thread)(void*);
  void* closure;
  int threads, warp_count, turn, running;
  int order[kMaxThreads / kLanes];
  Warp warps[kMaxThreads / kLanes];
  void* fibers[kMaxThreads];
  void* host;
  size_t shared_bytes;
  int at_barrier, barrier_line, votes, votes_of_last_barrier;
  const char* problem;
} block;

char* stack_top(int thread) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return stacks + (thread + 1) * kStackBytes;
}

void release_all_threads() {
  std::iota(block.order, block.order + block.warp_count, 0);
  std::shuffle(block.order, block.order + block.warp_count, random);
  for (int i = 0; i < block.warp_count; ++i) {
    const auto bits = random();
    Warp& warp = block.warps[i];
    warp.ready = ~0u;
    warp.meeting = 0;
    warp.first_lane = bits % kLanes;
    warp.descends = bits & kLanes;
  }
  block.turn = 0;
}

// Goes on with the next thread that is ready, or with the host if none is.
void yield(void** self) {
  while (block.turn < block.warp_count && !block.warps[block.order[block.turn]].ready) ++block.turn;
  if (block.turn == block.warp_count) return switch_fiber(self, block.host);
  const int warp = block.order[block.turn];
  threadIdx.x = warp * kLanes + block.warps[warp].next_lane();
  if (self != &block.fibers[threadIdx.x]) switch_fiber(self, block.fibers[threadIdx.x]);
}

Warp& park() {
  Warp& warp = block.warps[threadIdx.x / kLanes];
  warp.ready &= ~(1u << threadIdx.x % kLanes);
  return warp;
}

void thread_main() {
  forget_copies();
  block.thread(block.closure);
  --block.running;
  park();
  yield(&block.fibers[threadIdx.x]);
}

void run_block(size_t shared_bytes) {
  count_new_block();
  block.shared_bytes = shared_bytes;
  if (shared_bytes > 0) memset(dynamic_shared_bytes, 0xff, shared_bytes);
  for (int i = 0; i < block.threads; ++i) block.fibers[i] = new_fiber(stack_top(i), thread_main);
  block.running = block.threads;
  block.at_barrier = block.votes = 0;
  release_all_threads();
  yield(&block.host);
  if (block.problem || block.running == 0) return;
  const bool in_warp = std::any_of(block.warps, block.warps + block.warp_count,
                                   [](const Warp& warp) { return warp.meeting != 0; });
  block.problem = in_warp ? "divergent warp: a lane in the mask never reaches the instruction"
                          : "divergent barrier: a thread never reaches __syncthreads";
}

}  // namespace

bool is_global(const void* address) {
  const auto lies_in = [](const void* address, const void* first, size_t bytes) {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(first) < bytes;
  };
  const auto on_a_fiber = [&](const void* address) {
    return lies_in(address, stack_top(-1), kMaxThreads * kStackBytes);
  };
  return on_a_fiber(__builtin_frame_address(0)) && !on_a_fiber(address) &&
         !lies_in(address, dynamic_shared_bytes, block.shared_bytes);
}

void set_seed(unsigned long long seed) {
  const std::lock_guard lock(mutex);
  random.seed(seed);
}

const char* run_grid(dim3 grid, dim3 threads, size_t shared_bytes, void (*thread)(void*),
                     void* closure) {
  const std::lock_guard lock(mutex);
  const jagged::cpu::StandardFloatMode mode;
  gridDim = grid;
  blockDim = threads;
  block.thread = thread;
  block.closure = closure;
  block.threads = threads.x;
  block.warp_count = threads.x / kLanes;
  block.problem = nullptr;
  void* shared = nullptr;
  if (shared_bytes > 0 && posix_memalign(&shared, 128, shared_bytes) != 0) return "out of memory";
  dynamic_shared_bytes = static_cast<unsigned char*>(shared);

  const uint64_t count = uint64_t{grid.x} * grid.y * grid.z;
  uint64_t number = random() % count, stride = random() % count;
  while (std::gcd(stride, count) != 1) ++stride;
  for (uint64_t done = 0; done < count && !block.problem; ++done) {
    number = (number + stride) % count;
    blockIdx = {static_cast<unsigned>(number % grid.x),
                static_cast<unsigned>(number / grid.x % grid.y),
                static_cast<unsigned>(number / grid.x / grid.y)};
    run_block(shared_bytes);
  }
  free(shared);
  blockIdx.y = blockIdx.z = 0;  // For the stand-ins for CUB, which run on the host.
  if (!block.problem) return nullptr;
  problem_of_launch = block.problem + (", in block " + std::to_string(blockIdx.x));
  return problem_of_launch.c_str();
}

void fail(const char* problem) {
  block.problem = problem;
  switch_fiber(&block.fibers[threadIdx.x], block.host);
  abort();
}

int meet_block(int line, bool predicate) {
  if (block.at_barrier > 0 && line != block.barrier_line) {
    fail("divergent barrier: threads wait at different calls of __syncthreads");
  }
  block.barrier_line = line;
  block.votes += predicate;
  park();
  if (++block.at_barrier == block.threads) {
    block.votes_of_last_barrier = block.votes;
    block.at_barrier = block.votes = 0;
    release_all_threads();
  }
  yield(&block.fibers[threadIdx.x]);
  return block.votes_of_last_barrier;
}

void meet_warp(unsigned mask, void* slot, Resolve resolve) {
  const int lane = threadIdx.x % kLanes;
  if (!(mask >> lane & 1)) fail("divergent warp: a lane is not in its own mask");
  Warp& warp = park();
  warp.masks[lane] = mask;
  warp.resolves[lane] = resolve;
  warp.slots[lane] = slot;
  warp.meeting |= 1u << lane;
  bool complete = (warp.meeting & mask) == mask;
  for (int other = 0; complete && other < kLanes; ++other) {
    if (mask >> other & 1) complete = warp.masks[other] == mask && warp.resolves[other] == resolve;
  }
  if (complete) {
    resolve(warp.slots, mask);
    warp.meeting &= ~mask;
    warp.ready |= mask;
  }
  yield(&block.fibers[threadIdx.x]);
}

}  // namespace emulator
