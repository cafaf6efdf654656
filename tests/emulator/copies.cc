// `cp.async`. A copy lands as late as it may: when its thread waits for it.
#include <cstring>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

struct Copy {
  void* to;
  int bytes, batch;
  char data[16];
};

struct Queue {
  std::vector<Copy> copies;
  int batches = 0;
} queues[1024];

}  // namespace

void start_copy(void* to, const void* data, int bytes) {
  Queue& queue = queues[threadIdx.x];
  memcpy(queue.copies.emplace_back(Copy{to, bytes, queue.batches, {}}).data, data, bytes);
}

void commit_copies() { ++queues[threadIdx.x].batches; }

void land_copies(int pending_batches) {
  Queue& queue = queues[threadIdx.x];
  std::erase_if(queue.copies, [&](const Copy& copy) {
    const bool lands = copy.batch < queue.batches - pending_batches;
    if (lands) memcpy(copy.to, copy.data, copy.bytes);
    return lands;
  });
}

void forget_copies() {
  queues[threadIdx.x].copies.clear();
  queues[threadIdx.x].batches = 0;
}

}  // namespace emulator
