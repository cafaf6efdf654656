#include "kernels/segment/signatures.h"
#include "kernels/shared/fold_and_map_cuda.cuh"

namespace jagged::cuda {
namespace {

template <class V>
struct Centering {
  RowReader<V> scales;

  JO_DEVICE void prepare(Moments<V>& state, int64_t segment, int64_t column) const {
    CenterAndScale::prepare(state, scales.template read<1>(segment, column)[0]);
  }
  JO_DEVICE V apply(const Moments<V>& state, V x) const { return CenterAndScale::apply(state, x); }
};

}  // namespace

JO_CUDA_KERNEL(center_and_scale_v1) {
  const CenterAndScale args(call);
  dispatch_float(args.data.dtype, [&]<class T>(T) {
    using V = Accum<T>;
    fold_and_map<Moments<V>>(stream, args.grouping, RowReader<T>(args.data),
                             Centering<V>{RowReader<V>(args.scales)}, args.out);
  });
}

}  // namespace jagged::cuda
