#include "kernels/matmul/merged_cuda.cuh"

namespace jagged::cuda {
namespace {

template <class W>
struct MoveWord {
  MergedRows rows;
  Index places;
  int64_t words;
  bool gathers;

  JO_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / words, word = i - row * words, place = places[row];
    W& own = reinterpret_cast<W*>(rows.own_row(row))[word];
    if (place >= 0) {
      W& merged = reinterpret_cast<W*>(rows.merged_row(place))[word];
      gathers ? merged = own : own = merged;
    } else if (!gathers) {
      own = W{};
    }
  }
};

void move_rows(Stream& stream, const MergedRows& rows, const Index& places, bool gathers) {
  dispatch_word(rows.first.row_bytes(), [&]<class W>(W) {
    const int64_t words = rows.first.row_bytes() / sizeof(W);
    for_each(stream, places.size * words, MoveWord<W>{rows, places, words, gathers});
  });
}

}  // namespace

void Merger::place(Merging& merging, int64_t first_number, const Steps& numbers) {
  const auto is_bad = stream_.scratch<bool>(merging.elements);
  stream_.set_bytes(is_bad, 0, merging.elements);
  merging.is_bad = is_bad;
  const Faults faults = stream_.faults(name_);
  const bool names_elements = names_elements_;
  const int64_t size = merging.first.size;
  for_each(stream_, merging.elements * size, [=] __device__(int64_t i) {
    const int64_t element = i / size, number = first_number + numbers.at(element);
    Faults own = faults;
    if (names_elements) own.batch_element = number;
    const Fault fault = check_offset(merging.offsets_of(element), i % size, merging.rows);
    if (own.record(fault, names_elements ? number : 0)) is_bad[element] = true;
  });
  for_each(stream_, size, [=] __device__(int64_t s) { merging.merge_offset(s); });
  for_each(stream_, merging.places.size, [=] __device__(int64_t i) { merging.place_row(i); });
}

void Merger::gather(const MergedRows& rows, const Index& places) const {
  move_rows(stream_, rows, places, true);
}

void Merger::scatter(const MergedRows& rows, const Index& places) const {
  move_rows(stream_, rows, places, false);
}

}  // namespace jagged::cuda
