#include "kernels/segment/fold_cpu.h"
#include "kernels/segment/passes_cpu.h"
#include "kernels/segment/signatures.h"

namespace jagged::cpu {
namespace {

template <class T>
struct Centering {
  using State = Moments<Vec<T>>;
  RowReader<T> reader;
  RowReader<Accum<T>> scales;
  T* out;

  Columns<T> columns() const { return {reader.width}; }
  int64_t vectors() const { return columns().vectors(); }

  JO_SHARED void fold(int64_t begin, int64_t end, State* states) const {
    fold_rows(reader, columns(), begin, end, states);
  }

  JO_SHARED void finish(int64_t segment, int64_t, State* states) const {
    for (int64_t i = 0; i < vectors(); ++i) {
      CenterAndScale::prepare(states[i], scales.read(scales.row(segment), columns().start(i)));
    }
  }

  JO_SHARED void spread(int64_t begin, int64_t end, const State* states) const {
    write_rows(reader, out, begin, end, [&](const T* row, int64_t i, int64_t column) JO_INLINE {
      return CenterAndScale::apply(states[i], reader.read(row, column));
    });
  }
};

}  // namespace

JO_CPU_KERNEL(center_and_scale_v1) {
  const CenterAndScale args(call);
  const Ordering ordering = group(pool, args.grouping);
  fill_slack(pool, ordering, args.out);
  dispatch_float(args.data.dtype, [&]<class T>(T) {
    const Centering<T> body{{args.data, ordering.order}, {args.scales, {}}, args.out.as<T>()};
    run_pass(pool, ordering, args.data.row_bytes(), fold_pass(ordering, body));
  });
}

}  // namespace jagged::cpu
