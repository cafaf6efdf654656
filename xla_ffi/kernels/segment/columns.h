// A batch of narrow rows that shares its grouping, as a `dim` near the last one gives, is better
// run with its elements side by side, as the columns of wide rows. That is done a tile at a time,
// so the scratch space stays small. It suits any kernel that treats each column by itself.
#pragma once

#include <algorithm>

#include "runtime/batch.h"
#include "runtime/registry.h"

#define JO_FOR_KERNELS_BY_COLUMN(DEFINE) \
  DEFINE(center_and_scale_v1)            \
  DEFINE(segment_arg_extreme_v1)         \
  DEFINE(segment_recurrence_v1)          \
  DEFINE(segment_reduce_v1)              \
  DEFINE(segment_softmax_gradient_v1)    \
  DEFINE(segment_softmax_v1)             \
  DEFINE(share_among_winners_v1)

namespace jagged {

template <class Context>
class ColumnTiles {
 public:
  // One of the call's matrices, and the same for the elements first:first + count side by side.
  struct Move {
    Matrix own;  // That of element 0.
    Steps offsets;
    Pointer<void> tile;
    int64_t first, count;
    bool is_result;
  };

  ColumnTiles(const Batch& batch, int64_t tile_bytes, int64_t widest_row)
      : batch_(batch), kernel_(Registry<Context>::find(batch.call().kernel)) {
    constexpr int64_t kFewest = 16;
    if (batch.size() < kFewest || batch.has_sums()) return;
    element_ = batch.element(0);
    kernel_.roles(element_);  // Checks ranks and strides.
    const int64_t width = element_.inputs[0].shape[1];
    bool fits = true;
    for_each_array(element_, [&](const Array& own, const Array& whole, bool) {
      if (own.rank == 1) {
        fits &= batch.varying(whole) == 0;
      } else {
        fits &= own.size() > 0 && own.shape[1] == width && own.matrix().row_bytes() <= widest_row;
        element_bytes_ += own.bytes();
      }
    });
    if (fits) elements_ = lesser(batch.size(), tile_bytes / element_bytes_ / kFewest * kFewest);
  }

  // 0 if the batch is not of this kind.
  int64_t count() const { return elements_ ? ceil_div(batch_.size(), elements_) : 0; }

  int64_t scratch_bytes() const {
    const auto arrays = std::ssize(element_.inputs) + std::ssize(element_.outputs);
    return elements_ * element_bytes_ + arrays * kAlignment;
  }

  // `copy` carries out a `Move`.
  template <class Copy>
  void run(int64_t tile, Pointer<char> scratch, Context& context, const Copy& copy) const {
    const int64_t first = tile * elements_, count = lesser(elements_, batch_.size() - first);
    Call call = element_;
    std::vector<Move> results;
    for_each_array(call, [&](Array& own, const Array& whole, bool is_result) {
      if (own.rank == 1) return;
      const Move move{own.matrix(), batch_.offsets(whole), scratch, first, count, is_result};
      is_result ? results.push_back(move) : copy(move);
      own.point_to(scratch), own.shape[1] *= count;
      own.set_strides(true);
      scratch = pointer_cast<char>(scratch, ceil_div(own.bytes(), kAlignment) * kAlignment);
    });
    kernel_.run(call, context);
    for (const Move& move : results) copy(move);
  }

 private:
  static constexpr int64_t kAlignment = 64;

  template <class Visit>
  void for_each_array(Call& own, const Visit& visit) const {
    const Call& whole = batch_.call();
    for (size_t i = 0; i < own.inputs.size(); ++i) visit(own.inputs[i], whole.inputs[i], false);
    for (size_t i = 0; i < own.outputs.size(); ++i) visit(own.outputs[i], whole.outputs[i], true);
  }

  const Batch& batch_;
  const typename Registry<Context>::Kernel& kernel_;
  Call element_;
  int64_t element_bytes_ = 0, elements_ = 0;
};

}  // namespace jagged
