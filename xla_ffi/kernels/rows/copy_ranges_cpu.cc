#include "kernels/checks_cpu.h"
#include "kernels/rows/signatures.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

// Writes rows begin:end of the result, which are all inside ranges.
void copy_some(const CopyRanges args, int64_t begin, int64_t end) {
  const int64_t bytes = args.out.row_bytes();
  const char* values = args.values.as<char>();
  const char* values_end = values + args.values.rows * bytes;
  char* out = args.out.as<char>();
  const char* out_end = out + end * bytes;
  constexpr int64_t kAhead = 16, kShort = 128;
  for (int64_t range = last_start_at_or_before(args.offsets, begin), row = begin; row < end;
       ++range) {
    const int64_t ahead = args.starts[lesser(range + kAhead, args.starts.size - 1)];
    prefetch_element(values, ahead * bytes, kShort);
    const int64_t first = args.offsets[range], last = args.offsets[range + 1];
    const int64_t start = args.starts[range];
    throw_if(args.name, args.check_range(range, start, last - first));
    if (first == last) continue;
    const int64_t size = (lesser(last, end) - row) * bytes;
    const char* from = values + (start + row - first) * bytes;
    char* to = out + row * bytes;
    if (size <= kShort && out_end - to >= kShort && values_end - from >= kShort) {
      // Copying too much has no branch to mispredict, and the next range writes over the excess.
      copy_bytes(to, from, kShort);
    } else {
      copy_bytes(to, from, size);
    }
    row = last;
  }
}

}  // namespace

JO_CPU_KERNEL(copy_ranges_v1) {
  const CopyRanges args(call);
  validate_offsets(pool, args.offsets, args.out.rows, args.name);
  if (args.out.width == 0) return;
  const int64_t first = args.offsets[0], last = args.offsets[args.starts.size];
  fill_rows(pool, args.out, 0, first, args.fill);
  fill_rows(pool, args.out, last, args.out.rows, args.fill);
  parallel_for(pool, last - first, grain_for(args.out.row_bytes()),
               [&](int64_t begin, int64_t end) { copy_some(args, first + begin, first + end); });
}

}  // namespace jagged::cpu
