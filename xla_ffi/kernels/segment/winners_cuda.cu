#include "kernels/segment/fold_cuda.cuh"
#include "kernels/segment/map_cuda.cuh"
#include "kernels/segment/signatures.h"

namespace jagged::cuda {
namespace {

// Negates rows when the smallest wins, so that one set of kernels serves min and max.
template <class T>
struct SignedReader {
  using Element = T;
  RowReader<T> rows;
  Accum<T> sign;

  template <int kCount>
  struct Values {
    Pack<T, kCount> pack;
    Accum<T> sign;
    JO_DEVICE Accum<T> operator[](int i) const { return pack[i] * sign; }
  };

  template <int kCount>
  JO_DEVICE Values<kCount> read(int64_t row, int64_t column) const {
    return {rows.template read<kCount>(row, column), sign};
  }
};

// Keeps each segment's extreme and each winner's share, and then hands the shares out.
template <class T>
struct Sharing {
  RowReader<T> amounts;
  Accum<T>* extremes;
  Accum<T>* shares;

  template <int kCount>
  JO_DEVICE void write(int64_t segment, int64_t column, int64_t count,
                       const States<Ties<Accum<T>>, kCount>& ties) const {
    if (count == 0) return;
    const auto amount = amounts.template read<kCount>(segment, column);
    Pack<Accum<T>, kCount> extreme, share;
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      extreme.set(i, ties[i].best.value);
      share.set(i, amount[i] / ties[i].count);
    }
    store(extremes + segment * amounts.width + column, extreme);
    store(shares + segment * amounts.width + column, share);
  }

  template <int kCount, class Values>
  JO_DEVICE Pack<T, kCount> apply(int64_t segment, int64_t column, const Values& values) const {
    const auto extreme = load<kCount>(extremes + segment * amounts.width + column);
    const auto share = load<kCount>(shares + segment * amounts.width + column);
    Pack<T, kCount> result;
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) result.set(i, where_winner(values[i], extreme[i], share[i]));
    return result;
  }
};

}  // namespace

JO_CUDA_KERNEL(share_among_winners_v1) {
  const ShareAmongWinners args(call);
  const RowSegments segments = RowSegments::checked(stream, args.keys);
  const Grouping grouping = group(stream, segments);
  dispatch_float(args.data.dtype, [&]<class T>(T) {
    const int64_t size = args.amounts.rows * args.amounts.width;
    const SignedReader<T> reader{RowReader<T>(args.data), Accum<T>(args.largest ? 1 : -1)};
    const Sharing<T> sharing{RowReader<T>(args.amounts), stream.scratch<Accum<T>>(size),
                             stream.scratch<Accum<T>>(size)};
    reduce_segments<Ties<Accum<T>>>(stream, grouping, reader, sharing, args.data.width);
    map_rows<T>(stream, segments, reader, sharing, args.out);
  });
}

}  // namespace jagged::cuda
