#include "kernels/checks_cpu.h"
#include "kernels/rows/signatures.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

// Calls `body` with the row size as a constant, or with 0 for a size without a loop of its own.
template <class Body>
void with_row_bytes(int64_t bytes, const Body& body) {
  const auto run_if = [&]<int kBytes>() {
    if (bytes == kBytes) body(std::integral_constant<int64_t, kBytes>{});
    return bytes == kBytes;
  };
  const auto any_of = [&]<int... kBytes>() {
    return (run_if.template operator()<kBytes>() || ...);
  };
  if (!any_of.template operator()<1, 2, 4, 8, 12, 16, 32>()) {
    body(std::integral_constant<int64_t, 0>{});
  }
}

template <int64_t kBytes>
JO_SHARED void copy_row(char* to, const char* from, int64_t bytes) {
  if constexpr (kBytes > 0) {
    memcpy(to, from, kBytes);
  } else {
    copy_bytes(to, from, bytes);
  }
}

template <int64_t kBytes, class I>
void gather_by_ids(const GatherRows& args, const I* ids, int64_t begin, int64_t end) {
  const int64_t bytes = kBytes ? kBytes : args.table.row_bytes(), segments = args.table.rows;
  const char* table = args.table.as<char>();
  char* out = args.out.as<char>();
  const int64_t ahead = 12, prefetched = lesser(bytes, 8 * kCacheLine);
  for (int64_t row = begin; row < end; ++row) {
    if (kBytes == 0 && row + ahead < end)
      prefetch_element(table, ids[row + ahead] * bytes, prefetched);
    const int64_t id = ids[row];
    if (__builtin_expect(is_within(id, segments), 1)) {
      copy_row<kBytes>(out + row * bytes, table + id * bytes, bytes);
    } else {
      throw_if(args.grouping.name, args.grouping.check_id(row, id));
      memset(out + row * bytes, 0, bytes);
    }
  }
}

// Rows begin:end are all inside segments.
template <int64_t kBytes>
void gather_by_offsets(const GatherRows& args, int64_t begin, int64_t end) {
  const int64_t bytes = kBytes ? kBytes : args.table.row_bytes();
  const Index offsets = args.grouping.array;
  const char* table = args.table.as<char>();
  char* out = args.out.as<char>();
  for (int64_t segment = last_start_at_or_before(offsets, begin), row = begin; row < end;
       ++segment) {
    const int64_t stop = lesser(end, offsets[segment + 1]);
    if constexpr (kBytes > 0) {
      // Whole groups run past the segment's end, and the next segment writes over that.
      constexpr int64_t kGroup = lesser<int64_t>(16, 64 / kBytes);
      char group[kGroup * kBytes];
      for (int i = 0; i < kGroup; ++i) memcpy(group + i * kBytes, table + segment * kBytes, kBytes);
      for (; row < stop && row + kGroup <= end; row += kGroup) {
        memcpy(out + row * kBytes, group, sizeof group);
      }
    }
    for (; row < stop; ++row) copy_row<kBytes>(out + row * bytes, table + segment * bytes, bytes);
    row = stop;
  }
}

}  // namespace

JO_CPU_KERNEL(gather_rows_v1) {
  const GatherRows args(call);
  const Grouping& grouping = args.grouping;
  const int64_t bytes = args.out.row_bytes(), grain = grain_for(bytes + 4);
  if (grouping.is_offsets() || bytes == 0) validate_grouping(pool, grouping);
  if (bytes == 0) return;
  with_row_bytes(bytes, [&]<int64_t kBytes>(std::integral_constant<int64_t, kBytes>) {
    if (grouping.is_offsets()) {
      const int64_t first = grouping.array[0], last = grouping.array[grouping.segments];
      fill_rows(pool, args.out, 0, first, {});
      fill_rows(pool, args.out, last, grouping.rows, {});
      parallel_for(pool, last - first, grain, [&](int64_t begin, int64_t end) {
        gather_by_offsets<kBytes>(args, first + begin, first + end);
      });
    } else {
      parallel_for(pool, grouping.rows, grain, [&](int64_t begin, int64_t end) {
        grouping.array.visit(
            [&](const auto* ids) { gather_by_ids<kBytes>(args, ids, begin, end); });
      });
    }
  });
}

}  // namespace jagged::cpu
