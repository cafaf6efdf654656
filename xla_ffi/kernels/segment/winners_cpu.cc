#include "kernels/segment/fold_cpu.h"
#include "kernels/segment/passes_cpu.h"
#include "kernels/segment/signatures.h"

namespace jagged::cpu {
namespace {

// Negates rows when the smallest wins, so that one set of loops serves min and max.
template <class T>
struct SignedReader : RowReader<T> {
  Accum<T> sign;

  template <bool kMayPassEnd = true>
  JO_SHARED Vec<T> read(const T* row, int64_t column) const {
    return RowReader<T>::template read<kMayPassEnd>(row, column) * sign;
  }
};

template <class T>
struct Sharing {
  using State = Ties<Vec<T>>;
  SignedReader<T> reader;
  RowReader<T> amounts;
  T* out;

  Columns<T> columns() const { return {reader.width}; }
  int64_t vectors() const { return columns().vectors(); }

  JO_SHARED void fold(int64_t begin, int64_t end, State* states) const {
    fold_rows(reader, columns(), begin, end, states);
  }

  // From here on, a state's `count` holds each winner's share.
  JO_SHARED void finish(int64_t segment, int64_t count, State* states) const {
    for (int64_t i = 0; count > 0 && i < vectors(); ++i) {
      states[i].count = amounts.read(amounts.row(segment), columns().start(i)) / states[i].count;
    }
  }

  JO_SHARED void spread(int64_t begin, int64_t end, const State* states) const {
    for (int64_t position = begin; position < end; ++position) {
      const T* row = reader.row(position);
      reader.prefetch_row_of(out, position);
      columns().write(out + (row - reader.data), [&](int64_t i, int64_t column) {
        return where_winner(reader.read(row, column), states[i].best.value, states[i].count);
      });
    }
  }
};

}  // namespace

JO_CPU_KERNEL(share_among_winners_v1) {
  const ShareAmongWinners args(call);
  const Grouping grouping = group(pool, args.keys);
  fill_slack(pool, grouping, args.out);
  dispatch_float(args.data.dtype, [&]<class T>(T) {
    const Accum<T> sign = args.largest ? 1 : -1;
    const Sharing<T> body{
        {{args.data, grouping.order}, sign}, {args.amounts, {}}, args.out.as<T>()};
    run_pass(pool, grouping, args.data.row_bytes(), fold_pass(grouping, body));
  });
}

}  // namespace jagged::cpu
