// Writing an array from front to back, in pieces that are copied or filled.
#pragma once

#include "kernels/shared/source_cpu.h"
#include "runtime/grouping.h"

namespace jagged::cpu {

// Writes bytes begin:end of an array, and drops the parts of pieces that lie outside them. A piece
// is written in whole steps, so that short ones have no branch to mispredict, and the next piece
// writes over the excess.
class Writer {
 public:
  JO_SHARED Writer(char* out, int64_t begin, int64_t end, int64_t at, const Fill& fill)
      : out_(out), begin_(begin), end_(end), at_(at), fill_(&fill) {
    for (size_t i = 0; i < sizeof pattern_; i += sizeof fill) {
      memcpy(reinterpret_cast<char*>(&pattern_) + i, fill.bytes, sizeof fill);
    }
  }

  // A second step for every piece is cheaper than a guess at which ones need it.
  JO_SHARED void expect_pieces_of(int64_t mean_size) {
    least_ = mean_size > kStep / 2 ? 2 * kStep : 0;
  }

  JO_SHARED bool is_done() const { return at_ >= end_; }

  JO_SHARED void copy(const Source& source, int64_t from, int64_t size) {
    if (__builtin_expect(has_room(size) & (from + size + kMostExcess <= source.packed_bytes), 1)) {
      const char* data = source.data + from;
      write_steps(size, [&](int64_t i) { return *reinterpret_cast<const Word*>(data + i); });
    } else if (const int64_t first = greater(at_, begin_), last = lesser(at_ + size, end_);
               first < last) {
      source.read(out_ + first, from + (first - at_), last - first);
    }
    at_ += size;
  }

  JO_SHARED void fill(int64_t size) {
    if (__builtin_expect(has_room(size), 1)) {
      write_steps(size, [&](int64_t) { return pattern_; });
    } else if (const int64_t first = greater(at_, begin_), last = lesser(at_ + size, end_);
               first < last) {
      fill_bytes(out_ + first, last - first, *fill_);
    }
    at_ += size;
  }

 private:
  using Word = char __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));
  static constexpr int64_t kStep = 64, kMostExcess = 2 * kStep;

  JO_SHARED bool has_room(int64_t size) const {
    return (at_ >= begin_) & (at_ + size + kMostExcess <= end_);
  }

  template <class WordAt>
  JO_SHARED void write_steps(int64_t size, const WordAt& word_at) const {
    char* to = out_ + at_;
    int64_t done = 0;
    do {
#pragma GCC unroll 4
      for (int64_t i = 0; i < kStep; i += kVectorBytes) {
        *reinterpret_cast<Word*>(to + done + i) = word_at(done + i);
      }
      done += kStep;
    } while (done < greater(size, least_));
  }

  char* out_;
  int64_t begin_, end_, at_, least_ = 0;
  const Fill* fill_;
  Word pattern_;
};

// Segment `s` of `out` runs from starts[s] to the next start, or else to the row `last`. Calls
// `write(writer, s)`, which must write exactly that segment, and fills the slack. Tasks are cut by
// bytes, so a long segment is shared among threads.
template <class Write>
void write_rows(Pool& pool, const Matrix& out, const Index& starts, int64_t last, const Fill& fill,
                const Write& write) {
  const int64_t bytes = out.row_bytes(), first = starts[0];
  fill_rows(pool, out, 0, first, fill);
  fill_rows(pool, out, last, out.rows, fill);
  parallel_for(pool, (last - first) * bytes, kTaskBytes, [&](int64_t begin, int64_t end) {
    const Write own = write;  // Stores through `char*` would have its captures reloaded.
    int64_t segment = last_start_at_or_before(starts, first + begin / bytes);
    Writer writer(out.as<char>() + first * bytes, begin, end, (starts[segment] - first) * bytes,
                  fill);
    writer.expect_pieces_of((last - first) * bytes / starts.size);
    while (!writer.is_done()) own(writer, segment++);
  });
}

template <class Write>
void write_segments(Pool& pool, const Matrix& out, const Index& offsets, const Fill& fill,
                    const Write& write) {
  write_rows(pool, out, offsets, offsets[offsets.size - 1], fill, write);
}

}  // namespace jagged::cpu
