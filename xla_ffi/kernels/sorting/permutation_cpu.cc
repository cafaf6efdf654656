#include <atomic>

#include "kernels/shared/ordering_cpu.h"
#include "kernels/sorting/signatures.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

void throw_first_fault(const InvertPermutation& args) {
  std::vector<bool> seen(args.order.size);
  for (int64_t position = 0; position < args.order.size; ++position) {
    const int64_t value = args.order[position];
    throw_if(args.name, check_index(position, value, args.order.size));
    if (seen[value]) throw_fault(args.name, {Fault::kRepeated, position, value});
    seen[value] = true;
  }
}

// Returns whether `order` holds every number in begin:end.
template <class I>
bool invert_range(const I* order, int64_t size, I* out, int64_t begin, int64_t end) {
  std::fill(out + begin, out + end, -1);
  // Other numbers go to `unused`. Masks choose the address, as a branch would be mispredicted.
  I unused;
  const auto elsewhere = reinterpret_cast<uintptr_t>(&unused);
  const uintptr_t distance = reinterpret_cast<uintptr_t>(out + begin) - elsewhere;
#pragma GCC unroll 4
  for (int64_t i = 0; i < size; ++i) {
    const int64_t place = order[i] - begin;
    const uintptr_t is_own = -uintptr_t{is_within(place, end - begin)};
    *reinterpret_cast<I*>(elsewhere + (is_own & (distance + place * sizeof(I)))) =
        static_cast<I>(i);
  }
  I bits = 0;
  for (int64_t i = begin; i < end; ++i) bits |= out[i];
  return bits >= 0;
}

}  // namespace

JO_CPU_KERNEL(group_by_v1) {
  const GroupBy args(call);
  write_ordering(pool, args.ids, args.order, args.offsets);
}

// Anything but a permutation leaves some result unwritten. Each thread reads all of `order` and
// writes only its own range of the result, since cache lines that threads share cost more.
JO_CPU_KERNEL(invert_permutation_v1) {
  constexpr int64_t kMostParts = 16;
  const InvertPermutation args(call);
  const int64_t size = args.order.size, parts = lesser<int64_t>(pool.threads(), kMostParts);
  std::atomic<bool> has_gap{false};
  args.order.visit([&]<class I>(const I* order) {
    const int64_t grain = greater(grain_for(sizeof(I)), ceil_div(size, parts));
    parallel_for(pool, size, grain, [&](int64_t begin, int64_t end) {
      if (!invert_range(order, size, static_cast<I*>(args.out.data), begin, end)) has_gap = true;
    });
  });
  if (has_gap) throw_first_fault(args);
}

}  // namespace jagged::cpu
