#include "kernels/edges/edges_cpu.h"
#include "kernels/edges/prepare.h"

namespace jagged::cpu {
namespace {

void prepare(Pool& pool, const PrepareSegments& args) {
  const Grouping& ids = args.ids;
  const Prepared& out = args.out;
  parallel_for(pool, args.copied_bytes(), kTaskBytes, [&](int64_t begin, int64_t end) {
    memcpy(static_cast<char*>(args.copy.data) + begin, static_cast<char*>(ids.array.data) + begin,
           end - begin);
  });
  write_ordering(pool, ids, out.order, out.offsets);
  // Slack comes last, in its own order.
  int64_t position = out.offsets[ids.segments];
  out.outside.set(0, position < ids.rows ? out.order[position] : -1);
  while (position < ids.rows && ids.array[out.order[position]] == -1) ++position;
  out.outside.set(1, position < ids.rows ? out.order[position] : -1);
}

void prepare_end(Pool& pool, const PrepareSegments& own, const PrepareSegments& other) {
  const Prepared out = own.out;
  gather_ends(pool, other.ids, out.order, out.neighbors);
  const bool has_gaps = other.out.outside[0] >= 0;
  parallel_for(pool, own.ids.segments, grain_for(32), [&, out](int64_t first, int64_t last) {
    for (int64_t segment = first; segment < last; ++segment) {
      const int64_t begin = out.offsets[segment], end = out.offsets[segment + 1];
      int64_t count = end - begin;
      for (int64_t i = begin; has_gaps && i < end; ++i) count -= out.neighbors[i] < 0;
      out.degrees.set(segment, count);
    }
  });
}

}  // namespace

JO_CPU_KERNEL(prepare_segments_v1) { prepare(pool, PrepareSegments(call)); }

JO_CPU_KERNEL(prepare_edges_v1) {
  const PrepareEdges args(call);
  validate_edges(pool, args.ends);
  prepare(pool, args.sources);
  prepare(pool, args.targets);
  prepare_end(pool, args.sources, args.targets);
  prepare_end(pool, args.targets, args.sources);
}

}  // namespace jagged::cpu
