#include <array>

#include "kernels/checks_cpu.h"
#include "kernels/matmul/gemm_cpu.h"
#include "kernels/matmul/signatures.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

// Rows of the left operand that repay packing a block of the right one.
constexpr int64_t kBlockRows = 1020;

// A run of whole segments, or one of the pieces that a long segment is cut into.
struct Span {
  int64_t first_segment, last_segment, begin, end;
  int64_t piece = 0, pieces = 1;
};

// Runs cost about `run_rows`, and pieces have at most `piece_rows`.
std::vector<Span> cut_into_spans(const Index& offsets, int64_t run_rows, int64_t piece_rows) {
  constexpr int64_t kRowsPerMatrix = 8;  // What moving a segment's matrix costs.
  std::vector<Span> spans;
  int64_t cost = run_rows;
  for (int64_t segment = 0; segment + 1 < offsets.size; ++segment) {
    const int64_t begin = offsets[segment], end = offsets[segment + 1];
    if (end - begin > piece_rows) {
      const int64_t step = ceil_div(end - begin, ceil_div(end - begin, piece_rows));
      const int64_t pieces = ceil_div(end - begin, step);
      for (int64_t piece = 0, row = begin; piece < pieces; ++piece, row += step) {
        spans.push_back({segment, segment, row, lesser(end, row + step), piece, pieces});
      }
      cost = run_rows;
      continue;
    }
    cost += end - begin + kRowsPerMatrix;
    if (cost > run_rows) {
      spans.push_back({segment, segment, begin, end});
      cost = end - begin + kRowsPerMatrix;
    }
    spans.back().last_segment = segment;
    spans.back().end = end;
  }
  return spans;
}

// Calls `body(segment, begin, end)` for what the span holds of each segment.
template <class Body>
void for_each_segment(const Span& span, const Index& offsets, const Body& body) {
  for (int64_t segment = span.first_segment; segment <= span.last_segment; ++segment) {
    body(segment, greater(span.begin, offsets[segment]), lesser(span.end, offsets[segment + 1]));
  }
}

// Rows that are worth a task, if each meets a matrix of this size.
int64_t rows_worth_a_task(int64_t height, int64_t width) {
  constexpr int64_t kProducts = 4 << 20, kSmallestSide = 16;
  return ceil_div(kProducts, greater(height, kSmallestSide) * greater(width, kSmallestSide));
}

template <class T>
Operand<T> operand_of(const Matrix& matrix, bool transposed) {
  return {matrix.as<T>(), matrix.width, transposed, matrix.as<T>() + matrix.rows * matrix.width};
}

template <class T>
void multiply_segments(const JaggedMatmul& args, int64_t rows, Pool& pool) {
  const int64_t depth = args.values.width, width = args.out.width;
  const int64_t blocks = ceil_div(width, kBlockColumns<T>);
  const int64_t run_rows = rows_worth_a_task(depth, lesser(width, kBlockColumns<T>));
  // How rows are cut does not change their bits, so it may follow the number of threads.
  const int64_t fair_share =
      std::clamp<int64_t>(rows * blocks / (4 * pool.threads()), 48, kBlockRows);
  const auto spans = cut_into_spans(args.offsets, run_rows, greater(run_rows, fair_share));
  const Operand<T> values = operand_of<T>(args.values, false);
  const Rows<T> out{args.out.as<T>(), width};
  parallel_tasks(pool, std::ssize(spans) * blocks, [&](int64_t task) {
    const int64_t column = task % blocks * kBlockColumns<T>;
    const int64_t columns = lesser(kBlockColumns<T>, width - column);
    Gemm<T> gemm;
    for_each_segment(
        spans[task / blocks], args.offsets, [&](int64_t s, int64_t begin, int64_t end) {
          if (begin == end) return;
          const Operand<T> weights{args.weights.at<T>(s), args.weights.width, args.transposed,
                                   args.weights.at<T>(args.weights.count)};
          const T* bias = args.bias.data ? args.bias.as<T>() + s * width + column : nullptr;
          gemm.multiply({end - begin, columns, depth}, values.from(begin, 0),
                        weights.from(0, column), out.from(begin, column), bias);
        });
  });
}

template <class T>
constexpr int kThinLanes = 16 / sizeof(Accum<T>);
constexpr int64_t kThinDepth = 4;

// Matrices of a few numbers, for which setting up tiles would cost more than the products.
template <class T>
void multiply_thin(const JaggedMatmul args, int64_t begin, int64_t end) {
  using V = Vec<T, kThinLanes<T>>;
  const int64_t depth = args.values.width, width = args.out.width;
  const int64_t row_step = args.transposed ? 1 : width, column_step = args.transposed ? depth : 1;
  const T* x = args.values.as<T>() + begin * depth;
  T* to = args.out.as<T>() + begin * width;
  for (int64_t s = last_start_at_or_before(args.offsets, begin), row = begin; row < end; ++s) {
    Accum<T> numbers[kThinDepth + 1][kThinLanes<T>] = {};
    for (int64_t j = 0; j < width; ++j) {
      for (int64_t d = 0; d < depth; ++d) {
        numbers[d][j] = widen(args.weights.at<T>(s)[d * row_step + j * column_step]);
      }
      if (args.bias.data) numbers[kThinDepth][j] = widen(args.bias.as<T>()[s * width + j]);
    }
    const auto matrix = bit_cast<std::array<V, kThinDepth + 1>>(numbers);
    for (const int64_t stop = lesser(end, args.offsets[s + 1]); row < stop; ++row) {
      V sum = matrix[kThinDepth] + widen(x[0]) * matrix[0];
      for (int64_t d = 1; d < depth; ++d) sum += widen(x[d]) * matrix[d];
      store_first(to, sum, (end - row) * width);  // The next row writes over any excess.
      x += depth, to += width;
    }
  }
}

// Matrices of one number.
template <class T>
void scale_segments(const JaggedMatmul args, int64_t begin, int64_t end) {
  const T* x = args.values.as<T>();
  for (int64_t s = last_start_at_or_before(args.offsets, begin), row = begin; row < end; ++s) {
    const Accum<T> factor = widen(*args.weights.at<T>(s));
    const Accum<T> bias = args.bias.data ? widen(args.bias.as<T>()[s]) : 0;
    const int64_t stop = lesser(end, args.offsets[s + 1]);
    for (; row < stop; row += kLanes<T>) {
      store_first(args.out.as<T>() + row, load_before(x + row, x + end) * factor + bias, end - row);
    }
    row = stop;
  }
}

// Adds `pieces` consecutive arrays of `size` partial sums, in order.
template <class T>
void add_pieces(T* out, const Accum<T>* partials, int64_t pieces, int64_t size, int64_t begin,
                int64_t end) {
  for (int64_t at = begin; at < end; at += kLanes<T>) {
    Vec<T> sum{};
    for (int64_t piece = 0; piece < pieces; ++piece) sum += load(partials + piece * size + at);
    store_first(out + at, sum, end - at);
  }
}

template <class T>
void sum_outer_products(const JaggedOuter& args, Pool& pool) {
  const int64_t height = args.out.rows, width = args.out.width, size = height * width;
  const int64_t block_rows =
      ceil_div(height, ceil_div(height, kBlockRows / 2) * kTileRows) * kTileRows;
  const int64_t across = ceil_div(width, kBlockColumns<T>);
  const int64_t blocks = ceil_div(height, block_rows) * across;
  const int64_t run_rows = rows_worth_a_task(block_rows, lesser(width, kBlockColumns<T>));
  // This cut does change bits, so it follows the data alone. It makes about kTasks tasks at most,
  // which bounds the partial sums whatever the number of rows.
  constexpr int64_t kTasks = 128, kShortestPiece = 4096;
  const int64_t rows = args.offsets[args.out.count] - args.offsets[0];
  const int64_t piece_rows = std::max({run_rows, kShortestPiece, rows / ceil_div(kTasks, blocks)});
  const auto spans = cut_into_spans(args.offsets, run_rows, piece_rows);

  std::vector<int64_t> slots, first_pieces;
  int64_t slot_count = 0;
  for (const Span& span : spans) {
    if (span.pieces > 1 && span.piece == 0) first_pieces.push_back(std::ssize(slots));
    slots.push_back(span.pieces > 1 ? slot_count++ : -1);
  }
  const Scratch<Accum<T>> partials(slot_count * size + kLanes<T>);

  const Operand<T> x = operand_of<T>(args.x, true), y = operand_of<T>(args.y, false);
  parallel_tasks(pool, std::ssize(spans) * blocks, [&](int64_t task) {
    const int64_t row = task % blocks / across * block_rows;
    const int64_t column = task % across * kBlockColumns<T>, slot = slots[task / blocks];
    Gemm<T> gemm;
    for_each_segment(
        spans[task / blocks], args.offsets, [&](int64_t s, int64_t begin, int64_t end) {
          const auto multiply_into = [&]<class Out>(Out* matrix) {
            gemm.multiply({lesser(block_rows, height - row),
                           lesser(kBlockColumns<T>, width - column), end - begin},
                          x.from(row, begin), y.from(begin, column),
                          Rows<Out>{matrix, width}.from(row, column));
          };
          slot < 0 ? multiply_into(args.out.at<T>(s)) : multiply_into(&partials[slot * size]);
        });
  });

  constexpr int64_t kGrain = 4096;
  const int64_t parts = ceil_div(size, kGrain);
  parallel_tasks(pool, std::ssize(first_pieces) * parts, [&](int64_t task) {
    const int64_t first = first_pieces[task / parts], begin = task % parts * kGrain;
    add_pieces(args.out.at<T>(spans[first].first_segment), &partials[slots[first] * size],
               spans[first].pieces, size, begin, lesser(size, begin + kGrain));
  });
}

}  // namespace

JO_CPU_KERNEL(jagged_matmul_v1) {
  const JaggedMatmul args(call);
  validate_offsets(pool, args.offsets, args.values.rows, args.name);
  if (args.out.width == 0) return;
  const int64_t first = args.offsets[0], last = args.offsets[args.weights.count];
  fill_rows(pool, args.out, 0, first, {});
  fill_rows(pool, args.out, last, args.out.rows, {});
  dispatch_float(args.out.dtype, [&]<class T>(T) {
    if (args.out.width > kThinLanes<T> || !is_within(args.values.width - 1, kThinDepth)) {
      return multiply_segments<T>(args, last - first, pool);
    }
    const auto run = args.values.width * args.out.width == 1 ? scale_segments<T> : multiply_thin<T>;
    parallel_for(pool, last - first, grain_for(8),
                 [&](int64_t begin, int64_t end) { run(args, first + begin, first + end); });
  });
}

JO_CPU_KERNEL(jagged_outer_v1) {
  const JaggedOuter args(call);
  validate_offsets(pool, args.offsets, args.x.rows, args.name);
  if (args.out.rows == 0 || args.out.width == 0) return;
  dispatch_float(args.out.dtype, [&]<class T>(T) { sum_outer_products<T>(args, pool); });
}

}  // namespace jagged::cpu
