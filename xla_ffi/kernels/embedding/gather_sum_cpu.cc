// Sums gathered rows by bag, on one thread:
//
//   out[b, d] = sum or mean over p in offsets[b]:offsets[b + 1] of
//               weights[order[p], head of d] * table[ids[p], d]
//
// The columns are cut into strips of up to 8 vectors, whose sums stay in registers. Half and
// quantised rows are widened as they are read.
#include "kernels/embedding/gather_sum_cpu.h"

#include "kernels/embedding/rows_cpu.h"
#include "kernels/shared/passes_cpu.h"

namespace jagged::cpu {
namespace {

constexpr int64_t kBagsAhead = 8;

enum class Weighting { kNone, kByPosition, kByEdge, kOptional, kAny };

// What is fixed when the loop is compiled. A lookup waits for memory, so it can afford to decide
// much as it runs. A graph's rows mostly come from a cache, where that would cost a third more.
template <class TableRow>
struct ForLookup {
  using Row = TableRow;
  static constexpr bool kIsGraph = false;
  static constexpr Weighting kWeighting = Weighting::kOptional;
  static JO_HOST_DEVICE Index ids(const Index& given) { return given; }
};

template <class I, Weighting kGiven>
struct ForGraph {
  using Row = FloatRow<float>;
  static constexpr bool kIsGraph = true;
  static constexpr Weighting kWeighting = kGiven;
  static JO_HOST_DEVICE const I* ids(const Index& given) { return static_cast<I*>(given.data); }
};

// Sums one strip of `kVectors` vectors, starting at `column`. A last vector that would pass the
// row's end is masked, or in a graph moved back to end with the row.
template <class For, int kVectors>
__attribute__((noinline)) Skipped sum_strip(const GatherSum& task, int64_t first, int64_t last,
                                            int64_t column) {
  using Row = typename For::Row;
  using A = typename Row::Sum;
  constexpr int64_t kCount = kLanes<A>, kLast = (kVectors - 1) * kCount;
  constexpr bool kIsGraph = For::kIsGraph, kIsAny = For::kWeighting == Weighting::kAny;
  constexpr bool kHasOrder = kIsAny || For::kWeighting == Weighting::kByEdge;
  const EmbeddingTable table = task.table;
  const auto ids = For::ids(task.ids);
  const Index offsets = task.offsets, order = task.order;
  const A* const weights = task.weights.as<A>();
  const int64_t weight_stride = kIsGraph ? task.weights.stride : 1, positions = task.ids.size;
  const int64_t weight_rows = task.weights.rows;
  const int64_t rest = min(kCount, table.width - column - kLast);
  const auto start = [&](int i) JO_INLINE {
    return i * kCount - (kIsGraph && i == kVectors - 1 ? kCount - rest : 0);
  };
  const auto lanes = [&](int i) JO_INLINE { return kIsGraph || i < kVectors - 1 ? kCount : rest; };
  const int64_t first_byte = column * Row::kBits / 8;
  // A quantised row ends in its scale and bias: 8 bytes for 8-bit codes, and 4 for 4-bit ones.
  const int64_t bytes = (kLast + rest) * Row::kBits / 8 + (Row::kBits <= 8) * Row::kBits;
  const DType dtype = kIsGraph ? DType::kFloat32 : task.dtype;
  const int64_t size = bytes_of(dtype), out_stride = task.out_stride;
  const Vec<A> fill = splat<A>(task.fill);
  const bool is_mean = task.is_mean;
  char* out = task.out + column * size;
  int heads[kVectors] = {};
  for (int i = 0; kIsAny && task.weights.width > 1 && i < kVectors; ++i) {
    heads[i] = static_cast<int>((column + i * kCount) / (table.width / task.weights.width));
  }

  // Wide rows need fewer ids to keep as many lines on the way.
  const int64_t ids_ahead = kIsGraph && bytes > 4 * kCacheLine ? 24 : 40;

  Skipped skipped;
  int64_t end = kIsGraph || offsets.data ? offsets[first] : first;
  for (int64_t bag = first; bag < last; ++bag, out += out_stride) {
    const int64_t begin = std::exchange(end, kIsGraph || offsets.data ? offsets[bag + 1] : bag + 1);
    if (end - begin > kPieceRows) continue;
    if constexpr (!kIsGraph) {
      prefetch_lines(reinterpret_cast<uintptr_t>(out) + kBagsAhead * out_stride,
                     kVectors * kCount * size);
    }
    const int64_t ahead = end + ids_ahead <= positions ? ids_ahead : 0;
    Vec<A> sums[kVectors] = {};
    const int64_t skipped_before = skipped.count;
    for (int64_t position = begin; position < end; ++position) {
      const uintptr_t coming = address_of(table, ids[position + ahead]) + first_byte;
#pragma GCC unroll 8
      for (int64_t at = 0; at <= kLast * Row::kBits / 8; at += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<const void*>(coming + at), 0, kIntoL1);
      }
      if (!kIsGraph) __builtin_prefetch(reinterpret_cast<void*>(coming + bytes - 1), 0, kIntoL1);
      if (kHasOrder && order.data)
        prefetch_element(weights, order[position + ahead] * weight_stride, 1);
      const int64_t id = ids[position], edge = kHasOrder && order.data ? order[position] : position;
      if (!is_within(id, table.rows) || (kHasOrder && !is_within(edge, weight_rows))) [[unlikely]] {
        skipped.has_bad_id |= !kIsGraph && id != -1, ++skipped.count;
        continue;
      }
      // A graph's row starts at the strip, so that its vectors lie at constant offsets.
      const Row row{table, table.row(id) + kIsGraph * first_byte};
      const bool is_weighted = kIsGraph ? For::kWeighting != Weighting::kNone : weights != nullptr;
      const A weight = is_weighted ? weights[edge * weight_stride + heads[0]] : 1;
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) {
        sums[i] += row.read(!kIsGraph * column + start(i), lanes(i)) *
                   (kIsAny ? weights[edge * weight_stride + heads[i]] : weight);
      }
    }
    const int64_t count = end - begin - (skipped.count - skipped_before);
    if (is_mean && count > 1) {
#pragma GCC unroll 8
      for (int i = 0; i < kVectors; ++i) sums[i] /= static_cast<A>(count);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectors; ++i) {
      store_as(out, dtype, start(i), !kIsGraph || count > 0 ? sums[i] : fill, lanes(i));
    }
  }
  return skipped;
}

// Covers the columns with strips of these numbers of vectors, the widest that fits first.
template <class For, int... kVectors>
Skipped sum_strips(const GatherSum& task, int64_t first, int64_t last) {
  constexpr int64_t kCount = kLanes<typename For::Row::Sum>;
  Skipped skipped;
  int64_t column = 0;
  const auto take = [&](int vectors, auto strip) {
    for (; task.table.width - column > (vectors - 1) * kCount; column += vectors * kCount) {
      skipped = strip(task, first, last, column);
    }
  };
  (take(kVectors, &sum_strip<For, kVectors>), ...);
  return skipped;
}

template <class I, Weighting kWeighting>
constexpr auto kGraphStrips = &sum_strips<ForGraph<I, kWeighting>, 8, 7, 6, 5, 4, 3, 2, 1>;

auto strips_for(const GatherSum& task) {
  if (task.is_graph) {
    return task.ids.visit([&]<class I>(I*) {
      if (task.weights.width == 0) return kGraphStrips<I, Weighting::kNone>;
      if (task.weights.width > 1) return kGraphStrips<I, Weighting::kAny>;
      if (task.order.data) return kGraphStrips<I, Weighting::kByEdge>;
      return kGraphStrips<I, Weighting::kByPosition>;
    });
  }
  const auto of_row = []<class Row>(std::type_identity<Row>) {
    if constexpr (Row::kBits > 0) return &sum_strips<ForLookup<Row>, 8, 4, 2, 1>;
    if constexpr (Row::kBits == 0) return &sum_strips<ForLookup<Row>, 1>;
  };
  return task.dtype == DType::kFloat64 ? dispatch_row<double>(task.table, of_row)
                                       : dispatch_row<float>(task.table, of_row);
}

}  // namespace

Skipped gather_sum(GatherSum task, int64_t first, int64_t last) {
  // A lookup's bags are taken a few at a time, so that later strips find the ids, and the lines
  // that the hardware prefetched, still in cache.
  constexpr int64_t kBagsAtOnce = 64;
  const auto run = strips_for(task);
  Skipped skipped;
  for (int64_t stop; first < last; first = stop) {
    stop = task.is_graph ? last : min(last, first + kBagsAtOnce);
    const Skipped more = run(task, first, stop);
    skipped.count += more.count, skipped.has_bad_id |= more.has_bad_id;
    task.out += (stop - first) * task.out_stride;
  }
  return skipped;
}

Skipped gather_sum_piece(GatherSum task, int64_t begin, int64_t end, void* sums) {
  int64_t bounds[] = {begin, end};
  task.offsets = {bounds, 2, true}, task.out = static_cast<char*>(sums);
  task.is_mean = false, task.fill = 0;
  if (task.dtype != DType::kFloat64) task.dtype = DType::kFloat32;
  return gather_sum(task, 0, 1);
}

}  // namespace jagged::cpu
