#include "kernels/segment/softmax.h"

#include "kernels/segment/packed_cpu.h"
#include "kernels/segment/passes_cpu.h"

namespace jagged::cpu {
namespace {

// Reads a result and its cotangent together.
template <class T>
struct PairReader : RowReader<T> {
  RowReader<T> cotangent;

  template <bool kMayPassEnd = true>
  JO_SHARED ResultAndCotangent<Vec<T>> read(const T* row, int64_t column) const {
    return {RowReader<T>::template read<kMayPassEnd>(row, column),
            cotangent.template read<kMayPassEnd>(cotangent.data + (row - this->data), column)};
  }

  JO_SHARED void prefetch(int64_t position, int64_t column, int64_t columns) const {
    RowReader<T>::prefetch(position, column, columns);
    cotangent.prefetch(position, column, columns);
  }
};

template <class T, class Reader, class R>
struct FoldThenApply {
  using State = R;
  Reader reader;
  T* out;
  bool packs = rows_pack<T>(reader);

  Columns<T> columns() const { return {reader.width}; }
  int64_t vectors() const { return columns().vectors(); }

  // The last piece of a long segment packs too, however short, as all pieces must agree on lanes.
  JO_SHARED void fold(int64_t begin, int64_t end, State* states) const {
    if (!packs) return fold_rows(reader, columns(), begin, end, states);
    const T* rows = reader.row(begin);
    *states = fold_packed<State, T>((end - begin) * reader.width, reader.width,
                                    [&](int64_t at) JO_INLINE { return reader.read(rows, at); });
  }

  JO_SHARED void finish(int64_t, int64_t count, State* states) const {
    for (int64_t i = 0; count > 0 && i < vectors(); ++i) states[i].prepare();
  }

  JO_SHARED void spread(int64_t begin, int64_t end, const State* states) const {
    if (!packs) {
      return write_rows<T>(reader, out, begin, end,
                           [&](const T* row, int64_t i, int64_t at)
                               JO_INLINE { return states[i].apply(reader.read(row, at)); });
    }
    if (begin == end) return;
    const T* rows = reader.row(begin);
    write_packed(out + begin * reader.width, (end - begin) * reader.width,
                 [&](int64_t at) JO_INLINE { return states->apply(reader.read(rows, at)); });
  }
};

// Rows that would pack, were they in order, are worth copying into order and back.
template <class T>
class Staging {
 public:
  Staging(Pool& pool, const Grouping& grouping, int64_t width)
      : pool_(pool),
        grouping_(grouping),
        width_(width),
        active_(grouping.order.data && width_packs<T>(width)) {}

  RowReader<T> reader(Matrix matrix) {
    if (!active_) return {matrix, grouping_.order};
    const T* rows = matrix.as<T>();
    T* staged = buffer();
    each_element([=](int64_t in_order, int64_t original) { staged[in_order] = rows[original]; });
    matrix.data = staged;
    matrix.rows = grouping_.offsets[grouping_.segments()];
    return {matrix, {}};
  }

  template <class Write>
  void write(T* out, const Write& write_to) {
    T* staged = active_ ? buffer() : out;
    write_to(staged);
    if (!active_) return;
    each_element([=](int64_t in_order, int64_t original) { out[original] = staged[in_order]; });
  }

 private:
  T* buffer() { return buffers_.emplace_back(grouping_.positions * width_).data(); }

  template <class Move>
  void each_element(const Move& move) const {
    const int64_t live = grouping_.offsets[grouping_.segments()];
    parallel_for(pool_, live, grain_for(32), [&](int64_t begin, int64_t end) {
      const Index order = grouping_.order;
      for (int64_t at = begin, width = width_; at < end; ++at) {
        const int64_t row = order[at];
        for (int64_t column = 0; column < width; ++column)
          move(at * width + column, row * width + column);
      }
    });
  }

  Pool& pool_;
  const Grouping& grouping_;
  const int64_t width_;
  const bool active_;
  std::vector<Scratch<T>> buffers_;
};

template <template <class, bool> class R, class MakeReader>
void run(Pool& pool, const SegmentSoftmax& args, const MakeReader& make_reader) {
  const Grouping grouping = group(pool, args.keys);
  fill_slack(pool, grouping, args.out);
  dispatch_float(args.data.dtype, [&]<class T>(T) {
    Staging<T> staging(pool, grouping, args.data.width);
    const auto reader = make_reader(staging);
    using Reader = std::remove_const_t<decltype(reader)>;
    staging.write(args.out.as<T>(), [&](T* out) {
      run_pass(pool, grouping, 2 * args.data.row_bytes(),
               args.log
                   ? fold_pass(grouping, FoldThenApply<T, Reader, R<Vec<T>, true>>{reader, out})
                   : fold_pass(grouping, FoldThenApply<T, Reader, R<Vec<T>, false>>{reader, out}));
    });
  });
}

}  // namespace

JO_CPU_KERNEL(segment_softmax_v1) {
  const SegmentSoftmax args(call);
  run<Normalizer>(pool, args, [&](auto& staging) { return staging.reader(args.data); });
}

JO_CPU_KERNEL(segment_softmax_gradient_v1) {
  const SegmentSoftmaxGradient args(call);
  run<SoftmaxPullBack>(pool, args, [&]<class T>(Staging<T>& staging) {
    return PairReader<T>{staging.reader(args.data), staging.reader(args.cotangent)};
  });
}

}  // namespace jagged::cpu
