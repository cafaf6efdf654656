// Argmax, argmin and the gradient of max and min on CUDA. The winners of segment s in column d are
// the rows that attain its extreme of data [N, D].
//
//   segment_arg_extreme:  out[s, d] = the first winner, or -1
//   share_among_winners:  out[i, d] = amounts[s, d] / number of winners if i is one, else 0
//
// Blocks take equal chunks of the rows in segment order. See shared/sweep_cuda.cuh.
#include "kernels/segment/signatures.h"
#include "kernels/shared/fold_and_map_cuda.cuh"
#include "kernels/shared/fold_cuda.cuh"

namespace jagged::cuda {
namespace {

// Reverses the order of the values for a minimum, so that the kernels for max serve min too.
template <class T>
struct RankingReader : RowReader<T> {
  bool largest;

  template <int kCount>
  struct Values {
    Pack<T, kCount> pack;
    bool largest;
    JO_DEVICE Accum<T> operator[](int i) const { return largest ? pack[i] : reversed(pack[i]); }
  };

  template <int kCount>
  JO_DEVICE Values<kCount> values(const Pack<T, kCount>& staged, int64_t, int64_t) const {
    return {staged, largest};
  }
};

// `prepare` replaces a state's `count` of winners by one winner's share of the amount.
template <class T>
struct GradientSharing {
  using State = Ties<Accum<T>>;
  RowReader<T> amounts;
  bool ties_with_zero;

  JO_DEVICE void prepare(State& ties, int64_t segment, int64_t column) const {
    ties.count = amounts.template read<1>(segment, column)[0] / ties.sharers(ties_with_zero);
  }
  JO_DEVICE Accum<T> apply(const State& ties, Accum<T> x) const {
    return where_winner(x, ties.best.value, ties.count);
  }
};

struct ArgExtreme {
  Ordering ordering;
  Index out;
  int64_t width;

  template <int kCount, class State>
  JO_DEVICE void write(int64_t segment, int64_t column, int64_t count,
                       const States<State, kCount>& states) const {
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int64_t row =
          count > 0 ? ordering.row(ordering.offsets[segment] + states[i].place) : -1;
      out.set(segment * width + column + i, row);
    }
  }
};

}  // namespace

JO_CUDA_KERNEL(segment_arg_extreme_v1) {
  const SegmentArgExtreme args(call);
  const ArgExtreme writer{group(stream, args.grouping), args.out, args.data.width};
  dispatch_number(args.data.dtype, [&]<class T>(T) {
    const RankingReader<T> reader{RowReader<T>(args.data), args.largest};
    reduce_segments<FirstLargest<Accum<T>>>(stream, writer.ordering, reader, writer, writer.width);
  });
}

JO_CUDA_KERNEL(share_among_winners_v1) {
  const ShareAmongWinners args(call);
  dispatch_float(args.data.dtype, [&]<class T>(T) {
    const RankingReader<T> reader{RowReader<T>(args.data), args.largest};
    fold_and_map<Ties<Accum<T>>>(
        stream, args.grouping, reader,
        GradientSharing<T>{RowReader<T>(args.amounts), args.ties_with_zero}, args.out);
  });
}

}  // namespace jagged::cuda
