#include "kernels/shared/passes_cpu.h"

namespace jagged::cpu {
namespace {

struct LongWork {
  std::vector<LongSegment> segments;
  std::vector<Piece> pieces;
};

// A run of segments with few rows in all holds no long one, so most are never looked at.
void find_long(const Index& offsets, int64_t first, int64_t last, LongWork& work) {
  const int64_t begin = offsets[first], end = offsets[last];
  if (end - begin <= kPieceRows) return;
  if (last - first > 1) {
    find_long(offsets, first, (first + last) / 2, work);
    find_long(offsets, (first + last) / 2, last, work);
    return;
  }
  const auto first_slot = static_cast<int64_t>(work.pieces.size());
  work.segments.push_back({first, end - begin, first_slot, ceil_div(end - begin, kPieceRows)});
  for (int64_t at = begin, slot = first_slot; at < end; at += kPieceRows, ++slot) {
    work.pieces.push_back({first, at, lesser(end, at + kPieceRows), slot, first_slot});
  }
}

// The first segment with at least `work` before it, where a row and a segment count one each.
int64_t segment_after(const Index& offsets, int64_t work) {
  int64_t low = 0, high = offsets.size - 1;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (offsets[middle] - offsets[0] + middle < work) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace

void run_passes(Pool& pool, const Ordering& ordering, int64_t row_bytes, const Passes& passes) {
  if (row_bytes == 0) return;
  const Index& offsets = ordering.offsets;
  const int64_t segments = ordering.segments();
  LongWork long_work;
  find_long(offsets, 0, segments, long_work);
  const auto pieces = static_cast<int64_t>(long_work.pieces.size());
  if (pieces > 0) {
    for (const auto& pass : passes) pass->reserve(pieces);
  }

  constexpr int64_t kLeastRowCost = 16;
  const int64_t grain = grain_for(greater(row_bytes, kLeastRowCost));
  const int64_t pieces_per_task = ceil_div(grain, kPieceRows);
  const int64_t work = offsets[segments] - offsets[0] + segments;
  // Even shares, as a small call has only two.
  int64_t short_tasks = ceil_div(work, grain);
  // Finding a task's segments takes two searches, and one pass has nothing to keep in the cache.
  if (passes.size() == 1) short_tasks = lesser<int64_t>(short_tasks, 32 * pool.threads());
  const int64_t share = ceil_div(work, greater<int64_t>(short_tasks, 1));
  const int64_t piece_tasks = ceil_div(pieces, pieces_per_task);
  SerialPool serial;
  Pool& threads = short_tasks > 1 ? pool : serial;
  const auto for_pieces = [&](int64_t task, void (Pass::*step)(const Piece&)) {
    const int64_t end = lesser(pieces, (task + 1) * pieces_per_task);
    for (int64_t slot = task * pieces_per_task; slot < end; ++slot) {
      for (const auto& pass : passes) ((*pass).*step)(long_work.pieces[slot]);
    }
  };

  parallel_tasks(threads, short_tasks + piece_tasks, [&](int64_t task) {
    if (task >= short_tasks) return for_pieces(task - short_tasks, &Pass::fold);
    const int64_t first = segment_after(offsets, task * share);
    const int64_t last = segment_after(offsets, (task + 1) * share);
    if (first == last) return;
    for (const auto& pass : passes) pass->run_short(first, last);
  });
  const auto merge = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (const auto& pass : passes) pass->merge(long_work.segments[i]);
    }
  };
  parallel_for(threads, std::ssize(long_work.segments), grain, merge);
  if (std::ranges::any_of(passes, &Pass::writes_rows)) {
    parallel_tasks(threads, piece_tasks, [&](int64_t task) { for_pieces(task, &Pass::spread); });
  }
}

}  // namespace jagged::cpu
