#pragma once

#include "kernels/edges/signatures.h"
#include "kernels/segment/fold_cuda.cuh"

namespace jagged::cuda {

// Records bad edges, and gives the targets as a grouping in which those and slack edges have no
// segment. Offsets cannot say that: with them, an edge is also left out when its source is out of
// range.
Grouping live_targets(Stream& stream, const EdgeEnds& ends);

// `live_targets`, grouped.
Ordering group_edges(Stream& stream, const EdgeEnds& ends);

struct Heads {
  int64_t count, width;

  Heads(int64_t count, int64_t row_width)
      : count(count), width(count > 0 ? row_width / count : 0) {}

  // The place of an edge's weight for `column`.
  JO_DEVICE int64_t place(int64_t edge, int64_t column) const {
    return count == 1 ? edge : edge * count + column / width;
  }
};

// Reads weight * table[source] by edge, and `absent` where the source is out of range.
template <class T>
struct ProductReader {
  using Element = T;
  RowReader<T> table;
  Index sources;
  int64_t source_count;
  const T* weights;  // Or null, for weights of 1.
  Heads heads;
  T absent{};
  Accum<T> sign = 1;

  template <int kCount>
  struct Values {
    Pack<T, kCount> pack;
    Accum<T> weight;
    JO_DEVICE Accum<T> operator[](int i) const { return wrapping_multiply(pack[i], weight); }
  };

  template <int kCount>
  JO_DEVICE Values<kCount> read(int64_t edge, int64_t column) const {
    const int64_t source = sources[edge];
    Values<kCount> values{{}, 1};
    if (!is_within(source, source_count)) {
      JO_UNROLL
      for (int i = 0; i < kCount; ++i) values.pack.elements[i] = absent;
      return values;
    }
    values.pack = table.template read<kCount>(source, column);
    if (weights) values.weight = widen(weights[heads.place(edge, column)]) * sign;
    return values;
  }
};

// `lanes` neighbouring threads take one head of one edge.
template <int kCount, class T, class Reader>
static __global__ void __launch_bounds__(kBlockThreads, 2)
    sum_heads_kernel(Reader reader, Grouping targets, Heads heads, int lanes, T* out) {
  const int64_t place = global_thread() >> (31 - __clz(lanes));
  const int64_t edge = heads.count == 1 ? place : place / heads.count;
  const int64_t first = (place - edge * heads.count) * heads.width, step = lanes * kCount;
  const bool is_live = edge < targets.rows && is_within(targets.array[edge], targets.segments);
  // Sums of more terms than a block has go on in double.
  constexpr int kBlock = 256 / kCount;
  double earlier = 0;
  Accum<T> sum = 0;
  int taken = 0;
  for (int64_t at = (threadIdx.x & (lanes - 1)) * kCount; is_live && at < heads.width; at += step) {
    const auto values = reader.template read<kCount>(edge, first + at);
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) sum += values[i];
    if (++taken % kBlock == 0) earlier += sum, sum = 0;
  }
  if (taken >= kBlock) sum = static_cast<Accum<T>>(earlier + sum);
  sum = warp_reduce(sum, Plus{}, lanes);
  if (edge < targets.rows && (threadIdx.x & (lanes - 1)) == 0) out[place] = narrow<T>(sum);
}

// Writes [edges, heads]: the sum of what `reader` reads in each head of each edge that has a
// target.
template <class T, class Reader>
void sum_heads(Stream& stream, const Reader& reader, const Grouping& targets, const Heads& heads,
               T* out) {
  constexpr int kCount = kPackSize<T>;
  const bool packs = heads.width % kCount == 0;
  const auto reads = static_cast<uint64_t>(packs ? heads.width / kCount : heads.width);
  const int lanes = static_cast<int>(std::bit_ceil(lesser<uint64_t>(reads, kWarpSize)));
  stream.launch(packs ? sum_heads_kernel<kCount, T, Reader> : sum_heads_kernel<1, T, Reader>,
                {ceil_div(targets.rows * heads.count * lanes, kBlockThreads)}, reader, targets,
                heads, lanes, out);
}

}  // namespace jagged::cuda
