#include <bit>

#include "kernels/segment/reduce_cpu.h"

namespace jagged::cpu {
namespace {

// Wider rows are whole cache lines, so reading them in sorted order wastes nothing.
constexpr int64_t kWidestUnsortedBytes = 64;

// A row of the table: `kVectors` vectors, or with 0 a single number.
template <class T, class R, int kVectors>
struct Cell {
  using Value = std::conditional_t<kVectors == 0, Accum<T>, Vec<T>>;
  typename R::template Of<Value> states[greater(kVectors, 1)];

  JO_SHARED void push(const RowReader<T>& reader, const T* row) {
    if constexpr (kVectors == 0) {
      states[0].push(widen(*row));
    } else {
      const Columns<T> columns{reader.width};
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        states[i].push(reader.template read<kVectors == 1>(row, i == 0 ? 0 : columns.start(i)));
      }
    }
  }

  JO_SHARED void merge(const Cell& later) {
    for (int i = 0; i < greater(kVectors, 1); ++i) states[i].merge(later.states[i]);
  }

  JO_SHARED void write(const Statistic& statistic, int64_t segment, int64_t count) const {
    T* to = statistic.out.as<T>() + segment * statistic.out.width;
    if constexpr (kVectors == 0) {
      const T values[] = {statistic.fill.as<T>(),
                          narrow<T>(states[0].finish(statistic.totals(count)))};
      *to = values[count > 0];
    } else {
      // The bound only tells the compiler that no vector past the cell is read.
      const Columns<T> columns{lesser<int64_t>(statistic.out.width, kVectors * kLanes<T>)};
      write_statistic(statistic, columns, to, count, states);
    }
  }
};

// One stretch of rows, folded into a cell for each segment. A cell that has taken `kPieceRows` rows
// is set aside, and those are merged pairwise at the end, as the pieces of a sorted segment are.
template <class T, class Cell>
class Table {
 public:
  template <class I>
  void fold(const RowReader<T> reader, const I* ids, int64_t begin, int64_t end, int64_t segments) {
    cells = Scratch<Cell>(segments);
    counts = Scratch<uint32_t>(segments);
    Cell* const cell = cells.data();
    uint32_t* const count = counts.data();
    std::fill_n(cell, segments, Cell{});
    std::fill_n(count, segments, 0);
    const T* row = reader.data + begin * reader.width;
    for (int64_t at = begin; at < end; ++at, row += reader.width) {
      const int64_t id = ids[at];
      if (!is_within(id, segments)) continue;
      cell[id].push(reader, row);
      if (__builtin_expect(++count[id] % kPieceRows == 0, 0)) set_aside(id);
    }
    merge_pieces();
  }

  Scratch<Cell> cells;
  Scratch<uint32_t> counts;

 private:
  __attribute__((noinline)) void set_aside(int64_t id) {
    piece_of_.emplace_back(id, pieces_.size());
    pieces_.push_back(std::exchange(cells[id], Cell{}));
  }

  __attribute__((noinline)) void merge_pieces() {
    std::sort(piece_of_.begin(), piece_of_.end());
    for (size_t first = 0, size; first < piece_of_.size(); first += size) {
      const int64_t id = piece_of_[first].first;
      size = counts[id] / kPieceRows;
      const auto piece = [&](size_t i) -> Cell& { return pieces_[piece_of_[first + i].second]; };
      for (size_t step = 1; step < size; step *= 2) {
        for (size_t i = 0; i + step < size; i += 2 * step) piece(i).merge(piece(i + step));
      }
      piece(0).merge(cells[id]);
      cells[id] = piece(0);
    }
  }

  std::vector<Cell> pieces_;
  std::vector<std::pair<int64_t, size_t>> piece_of_;
};

template <class T, class Cell>
void reduce_with_tables(Pool& pool, const Keys& keys, const Matrix& data,
                        const Statistic& statistic) {
  const int64_t segments = keys.segments;
  // The cut changes the rounding, so it follows the shapes and not the number of threads.
  const int64_t most_parts = keys.rows / greater<int64_t>(12 * segments, 32768);
  const auto parts = static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(most_parts, 1, 16)));
  std::vector<Table<T, Cell>> tables(parts);
  parallel_tasks(pool, parts, [&](int64_t part) {
    keys.array.visit([&](const auto* ids) {
      tables[part].fold({data, {}}, ids, keys.rows * part / parts, keys.rows * (part + 1) / parts,
                        segments);
    });
  });
  parallel_for(pool, segments, grain_for(parts * sizeof(Cell)),
               [&, statistic](int64_t first, int64_t last) {
                 for (int64_t segment = first; segment < last; ++segment) {
                   Cell cell = tables[0].cells[segment];
                   int64_t count = tables[0].counts[segment];
                   for (int64_t part = 1; part < parts; ++part) {
                     cell.merge(tables[part].cells[segment]);
                     count += tables[part].counts[segment];
                   }
                   cell.write(statistic, segment, count);
                 }
               });
}

int64_t vectors_of(const Matrix& data) {
  return ceil_div(data.width * greater<int64_t>(bytes_of(data.dtype), 4), kVectorBytes);
}

}  // namespace

bool is_better_unsorted(const SegmentReduce& args) {
  const Keys& keys = args.keys;
  if (keys.is_offsets() || keys.rows > UINT32_MAX || args.data.width == 0) return false;
  if (args.statistics.size() > 1 || !args.statistics[0].is_plain()) return false;
  // A table of vectors pays only while it is much smaller than the data.
  return args.data.width == 1 ||
         (vectors_of(args.data) <= lesser<int64_t>(2, kWidestUnsortedBytes / kVectorBytes) &&
          keys.segments <= keys.rows / 4);
}

void reduce_unsorted(Pool& pool, const Keys& keys, const Matrix& data, const Statistic& statistic) {
  statistic.dispatch_plain([&]<class T, class R>(T, R) {
    const auto reduce = data.width == 1         ? reduce_with_tables<T, Cell<T, R, 0>>
                        : vectors_of(data) == 1 ? reduce_with_tables<T, Cell<T, R, 1>>
                                                : reduce_with_tables<T, Cell<T, R, 2>>;
    reduce(pool, keys, data, statistic);
  });
}

}  // namespace jagged::cpu
