// A back end of kernels with known mistakes, each in a copy of table[ids].
#include "runtime/cpu/kernel.h"

namespace jagged::declared {

struct Gather {
  const Array &table, &ids, &out;

  Gather(const Call& call, Roles* = nullptr)
      : table(call.inputs.at(0)), ids(call.inputs.at(1)), out(call.outputs.at(0)) {}
};

using right = Gather;
using stray_read = Gather;
using unwritten = Gather;
using unset_scratch = Gather;
using by_threads = Gather;
using wild_shift = Gather;
using race = Gather;

}  // namespace jagged::declared

namespace jagged::cpu {
namespace {

enum class Mistake { kNone, kStrayRead, kUnwritten, kUnsetScratch, kByThreads, kWildShift, kRace };

volatile int64_t shared;

void gather(const declared::Gather& call, Pool& pool, Mistake mistake) {
  const Index table = call.table.index(), ids = call.ids.index();
  const Index out = call.out.index();
  expect(out.size == ids.size && table.size > 0, "a table, and a result for each id");
  const Scratch<int64_t> unset(1);
  parallel_for(pool, ids.size, 1, [&](int64_t i, int64_t) {
    const bool is_valid = is_within(ids[i], table.size + (mistake == Mistake::kStrayRead));
    if (mistake == Mistake::kWildShift) shared = 1 << ids[i];
    if (mistake == Mistake::kRace) shared = i;
    if (is_valid) return out.set(i, table[ids[i]]);
    if (mistake == Mistake::kUnwritten) return;
    out.set(i, mistake == Mistake::kUnsetScratch ? unset[0]
               : mistake == Mistake::kByThreads  ? pool.threads()
                                                 : 0);
  });
}

}  // namespace

JO_CPU_KERNEL(right) { gather(call, pool, Mistake::kNone); }
JO_CPU_KERNEL(stray_read) { gather(call, pool, Mistake::kStrayRead); }
JO_CPU_KERNEL(unwritten) { gather(call, pool, Mistake::kUnwritten); }
JO_CPU_KERNEL(unset_scratch) { gather(call, pool, Mistake::kUnsetScratch); }
JO_CPU_KERNEL(by_threads) { gather(call, pool, Mistake::kByThreads); }
JO_CPU_KERNEL(wild_shift) { gather(call, pool, Mistake::kWildShift); }
JO_CPU_KERNEL(race) { gather(call, pool, Mistake::kRace); }

}  // namespace jagged::cpu
