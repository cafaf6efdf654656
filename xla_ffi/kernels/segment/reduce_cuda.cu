#include "kernels/segment/reduce_cuda.cuh"

namespace jagged::cuda {

JO_CUDA_KERNEL(segment_reduce_v1) {
  const SegmentReduce args(call);
  const Grouping grouping = group(stream, args.keys);
  for (const Statistic& statistic : args.statistics) {
    statistic.dispatch([&]<class T, class R>(T, R) {
      using State = typename R::template Of<Accum<T>>;
      reduce_segments<State>(stream, grouping, RowReader<T>(args.data),
                             StatisticWriter<T>{statistic}, args.data.width);
    });
  }
}

}  // namespace jagged::cuda
