// Reduces rows with unsorted ids in their own order, into tables with a cell for each segment.
// While the tables stay in cache, that beats sorting the ids and reading the rows out of order.
#include <bit>

#include "kernels/segment/reduce_cpu.h"

namespace jagged::cpu {
namespace {

constexpr int64_t kLargestWideTable = 8 << 20;

enum class Cell { kNumber, kVector, kVectors };

// The cells of segments first:last, over one stretch of rows. A cell that has taken `kPieceRows`
// rows is set aside, and those are merged pairwise at the end, as a sorted segment's pieces are.
template <class T, class R, Cell kCell>
class Table {
 public:
  using State =
      typename R::template Of<std::conditional_t<kCell == Cell::kNumber, Accum<T>, Vec<T>>>;

  Table(int64_t width, int64_t first, int64_t last)
      : columns_{width},
        first_(first),
        size_(last - first),
        cells_(size_ * vectors()),
        counts_(size_) {}

  template <class I>
  void fold(const RowReader<T> reader, const I* ids, int64_t begin, int64_t end) {
    const int64_t first = first_, size = size_, states = vectors();
    State* const cells = cells_.data();
    uint32_t* const counts = counts_.data();
    std::fill_n(cells, size * states, State{});
    std::fill_n(counts, size, 0);
    const T* row = reader.data + begin * reader.width;
    for (int64_t at = begin; at < end; ++at, row += reader.width) {
      const int64_t id = ids[at] - first;
      if (!is_within(id, size)) continue;
      State* cell = cells + id * states;
      if constexpr (kCell == Cell::kNumber) {
        cell->push(widen(*row));
      } else if constexpr (kCell == Cell::kVector) {
        cell->push(reader.read(row, 0));
      } else {
        const int64_t ahead = ids[lesser(at + 8, end - 1)] - first;
        prefetch_element(cells, ahead * states, lesser<int64_t>(states, 16) * sizeof(State));
        for (int64_t i = 0; i < states - 1; ++i) cell[i].push(load(row + i * kLanes<T>));
        cell[states - 1].push(load(row + reader.width - kLanes<T>));
      }
      if (__builtin_expect(++counts[id] % kPieceRows == 0, 0)) set_aside(id);
    }
    merge_pieces();
  }

  // Takes in the same segments of `later` tables, and writes some of them.
  void finish(const Statistic statistic, const Table* later, int64_t later_count, int64_t begin,
              int64_t end) {
    for (int64_t id = begin; id < end; ++id) {
      int64_t count = counts_[id];
      for (int64_t i = 0; i < later_count; ++i) {
        merge(cell(id), later[i].cell(id));
        count += later[i].counts_[id];
      }
      T* to = statistic.out.as<T>() + (first_ + id) * columns_.width;
      if constexpr (kCell == Cell::kNumber) {
        const T values[] = {statistic.fill.as<T>(),
                            narrow<T>(cell(id)->finish(statistic.totals(count)))};
        *to = values[count > 0];
      } else {
        write_statistic(statistic, columns_, to, count, cell(id));
      }
    }
  }

  int64_t size() const { return size_; }

 private:
  int64_t vectors() const { return kCell == Cell::kVectors ? columns_.vectors() : 1; }
  State* cell(int64_t id) const { return &cells_[id * vectors()]; }

  void merge(State* states, const State* later) const {
    for (int64_t i = 0; i < vectors(); ++i) states[i].merge(later[i]);
  }

  __attribute__((noinline)) void set_aside(int64_t id) {
    piece_of_.emplace_back(id, pieces_.size());
    for (int64_t i = 0; i < vectors(); ++i) pieces_.push_back(std::exchange(cell(id)[i], State{}));
  }

  __attribute__((noinline)) void merge_pieces() {
    std::sort(piece_of_.begin(), piece_of_.end());
    for (size_t first = 0, count; first < piece_of_.size(); first += count) {
      const int64_t id = piece_of_[first].first;
      count = counts_[id] / kPieceRows;
      const auto piece = [&](size_t i) { return &pieces_[piece_of_[first + i].second]; };
      for (size_t step = 1; step < count; step *= 2) {
        for (size_t i = 0; i + step < count; i += 2 * step) merge(piece(i), piece(i + step));
      }
      merge(piece(0), cell(id));
      std::copy_n(piece(0), vectors(), cell(id));
    }
  }

  Columns<T> columns_;
  int64_t first_, size_;
  Scratch<State> cells_;
  Scratch<uint32_t> counts_;
  std::vector<State> pieces_;
  std::vector<std::pair<int64_t, size_t>> piece_of_;
};

template <class Table>
void reduce_with_tables(Pool& pool, const Keys& keys, const Matrix& data,
                        const Statistic& statistic) {
  const int64_t rows = keys.rows, segments = keys.segments, row_bytes = data.row_bytes();
  // Cutting the rows into parts changes the rounding, so that follows the shapes. Sharing out the
  // segments does not, so that gives any other threads work, if rows are worth skipping.
  const int64_t most_parts =
      rows / greater(12 * segments, grain_for(greater<int64_t>(row_bytes, 8)));
  const auto parts = static_cast<int64_t>(std::bit_floor(std::clamp<uint64_t>(most_parts, 1, 16)));
  const bool is_worth_sharing = row_bytes >= kCacheLine && rows * row_bytes > 2 * kTaskBytes;
  const int64_t shares = is_worth_sharing ? ceil_div<int64_t>(pool.threads(), parts) : 1;
  std::vector<Table> tables;
  for (int64_t i = 0; i < shares * parts; ++i) {
    tables.emplace_back(data.width, segments * (i / parts) / shares,
                        segments * (i / parts + 1) / shares);
  }
  parallel_tasks(pool, shares * parts, [&](int64_t i) {
    keys.array.visit([&](const auto* ids) {
      tables[i].fold({data, {}}, ids, rows * (i % parts) / parts, rows * (i % parts + 1) / parts);
    });
  });
  for (Table* table = tables.data(); table != tables.data() + tables.size(); table += parts) {
    parallel_for(pool, table->size(), grain_for(parts * row_bytes),
                 [&](int64_t begin, int64_t end) {
                   table->finish(statistic, table + 1, parts - 1, begin, end);
                 });
  }
}

int64_t vectors_of(const Matrix& data) {
  return ceil_div(data.width * greater<int64_t>(bytes_of(data.dtype), 4), kVectorBytes);
}

}  // namespace

bool is_better_unsorted(const SegmentReduce& args) {
  const Keys& keys = args.keys;
  if (keys.is_offsets() || keys.rows > UINT32_MAX || args.data.width == 0) return false;
  if (args.statistics.size() > 1 || !args.statistics[0].is_plain()) return false;
  if (args.data.width == 1) return true;
  const int64_t cell_bytes = vectors_of(args.data) * kVectorBytes;
  if (cell_bytes <= kCacheLine) return keys.segments <= keys.rows / 4;
  return keys.segments <= lesser(keys.rows / 12, kLargestWideTable / cell_bytes);
}

void reduce_unsorted(Pool& pool, const Keys& keys, const Matrix& data, const Statistic& statistic) {
  statistic.dispatch_plain([&]<class T, class R>(T, R) {
    const auto reduce = data.width == 1         ? reduce_with_tables<Table<T, R, Cell::kNumber>>
                        : vectors_of(data) == 1 ? reduce_with_tables<Table<T, R, Cell::kVector>>
                                                : reduce_with_tables<Table<T, R, Cell::kVectors>>;
    reduce(pool, keys, data, statistic);
  });
}

}  // namespace jagged::cpu
