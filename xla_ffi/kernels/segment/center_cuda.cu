#include "kernels/segment/fold_and_map_cuda.cuh"
#include "kernels/segment/signatures.h"

namespace jagged::cuda {
namespace {

template <class V>
struct Centering {
  const V* scales;

  JO_DEVICE void prepare(Moments<V>& state, int64_t element) const {
    CenterAndScale::prepare(state, scales[element]);
  }
  JO_DEVICE V apply(const Moments<V>& state, V x) const { return CenterAndScale::apply(state, x); }
};

}  // namespace

JO_CUDA_KERNEL(center_and_scale_v1) {
  const CenterAndScale args(call);
  dispatch_float(args.data.dtype, [&]<class T>(T) {
    using V = Accum<T>;
    fold_and_map<T, Moments<V>>(stream, args.grouping, RowReader<T>(args.data),
                                Centering<V>{args.scales.as<V>()}, args.out);
  });
}

}  // namespace jagged::cuda
