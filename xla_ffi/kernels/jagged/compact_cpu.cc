#include "kernels/jagged/compact.h"

#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

// The places that some rows went to: `first` and the `count - 1` after it.
struct Written {
  int64_t first = 0, count = 0;
};

constexpr char kInOrder[] = "places that count up from 0 to the last offset";

// A mask is the worst of branches, so each block first lists its kept rows without one.
// `kBytes` is the size of a row, or 0 for any.
template <int64_t kBytes, class I>
Written compact(const CompactRows& args, const I* places, int64_t begin, int64_t end) {
  constexpr int64_t kBlock = 512, kAhead = 4;
  const int64_t bytes = kBytes ? kBytes : args.out.row_bytes(), capacity = args.out.rows;
  const char* values = args.values.as<char>();
  char* out = args.out.as<char>();
  int64_t kept[kBlock];
  Written written;
  for (int64_t block = begin; block < end; block += kBlock) {
    int64_t count = 0;
    for (int64_t row = block, stop = lesser(end, block + kBlock); row < stop; ++row) {
      kept[count] = row;
      count += is_within(places[row], capacity);
    }
    if (written.count == 0 && count > 0) written.first = places[kept[0]];
    for (int64_t i = 0; i < count; ++i) {
      expect(places[kept[i]] == written.first + written.count++, kInOrder);
      if (bytes >= kCacheLine && i + kAhead < count) {
        prefetch_element(values, kept[i + kAhead] * bytes, lesser(bytes, 8 * kCacheLine));
      }
      copy_bytes(out + places[kept[i]] * bytes, values + kept[i] * bytes, bytes);
    }
  }
  return written;
}

}  // namespace

JO_CPU_KERNEL(compact_rows_v1) {
  const CompactRows args(call);
  const int64_t bytes = args.out.row_bytes();
  if (bytes == 0) return;
  fill_rows(pool, args.out, args.kept(), args.out.rows, {});
  const int64_t grain = grain_for(bytes + 4);
  std::vector<Written> tasks(ceil_div(args.values.rows, grain));
  args.places.visit([&]<class I>(const I* places) {
    const auto run = bytes == 4 ? compact<4, I> : bytes == 8 ? compact<8, I> : compact<0, I>;
    parallel_for(pool, args.values.rows, grain, [&](int64_t begin, int64_t end) {
      tasks[begin / grain] = run(args, places, begin, end);
    });
  });
  int64_t next = 0;
  for (const Written& written : tasks) {
    expect(written.count == 0 || written.first == next, kInOrder);
    next += written.count;
  }
  expect(next == args.kept(), kInOrder);
}

}  // namespace jagged::cpu
