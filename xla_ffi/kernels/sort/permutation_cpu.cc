#include <atomic>
#include <numeric>

#include "kernels/checks_cpu.h"
#include "kernels/sort/segments_cpu.h"
#include "kernels/sort/signatures.h"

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

}  // namespace

JO_CPU_KERNEL(group_by_v1) {
  const GroupBy args(call);
  if (!is_sorted(pool, args.ids)) {
    validate_keys(pool, args.ids);
    return sort_by_id(pool, args.ids, args.order, args.offsets);
  }
  const Grouping grouping = group(pool, args.ids);
  parallel_for(pool, args.offsets.size, grain_for(12), [&](int64_t begin, int64_t end) {
    const Index from = grouping.offsets, to = args.offsets;
    for (int64_t i = begin; i < end; ++i) to.set(i, from[i]);
  });
  args.order.visit([&]<class I>(I* order) {
    parallel_for(pool, args.order.size, grain_for(sizeof(I)), [&](int64_t begin, int64_t end) {
      std::iota(order + begin, order + end, static_cast<I>(begin));
    });
  });
}

// Anything but a permutation leaves some result unwritten, which one sweep finds.
JO_CPU_KERNEL(invert_permutation_v1) {
  const InvertPermutation args(call);
  const int64_t size = args.order.size;
  fill_index(pool, args.out, 0, size, -1);
  std::atomic<bool> has_gap{false};
  args.order.visit([&]<class I>(const I* order) {
    I* const out = static_cast<I*>(args.out.data);
    parallel_for(pool, size, grain_for(sizeof(I)), [=](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (!is_within(order[i], size)) return;
        std::atomic_ref(out[order[i]]).store(static_cast<I>(i), std::memory_order_relaxed);
      }
    });
    parallel_for(pool, size, grain_for(sizeof(I)), [&](int64_t begin, int64_t end) {
      I bits = 0;
      for (int64_t i = begin; i < end; ++i) bits |= out[i];
      if (bits < 0) has_gap = true;
    });
  });
  if (has_gap) throw_first_fault(args);
}

}  // namespace jagged::cpu
