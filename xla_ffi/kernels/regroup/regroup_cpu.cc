#include "kernels/regroup/signatures.h"
#include "runtime/cpu/kernel.h"
#include "runtime/cpu/streaming.h"

namespace jagged::cpu {
namespace {

std::vector<Block> validated_blocks(const Regroup& args) {
  const auto check_widths = [&](const char* name, const Index& shapes, const auto& tensors) {
    for (int64_t i = 0; i < shapes.size; ++i) {
      if (const Fault fault = check_width(shapes, i, tensors[i].width))
        throw_fault(args.op + name, fault);
    }
  };
  check_widths(": in_shapes", args.in_shapes, args.ins());
  check_widths(": out_shapes", args.out_shapes, args.outs());

  const std::string name = args.op + ": permutes";
  std::vector<std::vector<char>> written;
  for (const Matrix& out : args.outs()) written.emplace_back(out.width);
  std::vector<Block> blocks;
  for (int64_t row = 0; row < args.blocks(); ++row) {
    const Block block = Block::read(args.plan, row);
    throw_if(name, block.check(row, block.in, args.in_shapes, args.in_shapes.size));
    throw_if(name, block.check(row, block.out, args.out_shapes, args.out_shapes.size));
    if (block.length == 0) continue;
    char* columns = written[block.out.tensor].data();
    if (const void* again = memchr(columns + block.out.column, 1, block.length)) {
      throw_fault(name, {Fault::kOverlap, row, static_cast<const char*>(again) - columns, 0});
    }
    memset(columns + block.out.column, 1, block.length);
    blocks.push_back(args.transposed ? Block{block.out, block.in, block.length} : block);
  }
  return blocks;
}

// A stretch of every row of a tensor.
struct Strip {
  char* data;
  int64_t row_bytes;

  Strip(const Matrix& matrix, int64_t column)
      : data(matrix.as<char>() + column * bytes_of(matrix.dtype)), row_bytes(matrix.row_bytes()) {}
  char* row(int64_t number) const { return data + number * row_bytes; }
};

// Columns of a target that are the sum of the same `count` terms: none, one or, transposed, more.
struct Run {
  Strip target;
  int64_t bytes, first_term, count;
};

struct Schedule {
  std::vector<Run> runs;
  std::vector<Strip> terms;
};

// Sweeps each target's columns from left to right, cutting wherever a block starts or ends.
Schedule make_schedule(const Regroup& args, std::vector<Block> blocks) {
  std::ranges::stable_sort(
      blocks, {}, [](const Block& block) { return std::pair(block.out.tensor, block.out.column); });
  Schedule schedule;
  auto next = blocks.begin();
  std::vector<Block> open;
  for (int64_t tensor = 0; tensor < std::ssize(args.targets); ++tensor) {
    const Matrix& target = args.targets[tensor];
    const auto has_next = [&] { return next != blocks.end() && next->out.tensor == tensor; };
    for (int64_t column = 0, stop; column < target.width; column = stop) {
      while (has_next() && next->out.column == column) open.push_back(*next++);
      stop = has_next() ? next->out.column : target.width;
      const int64_t first_term = std::ssize(schedule.terms);
      for (const Block& block : open) {
        stop = lesser(stop, block.out.column + block.length);
        schedule.terms.emplace_back(args.sources[block.in.tensor],
                                    block.in.column + column - block.out.column);
      }
      const int64_t bytes = (stop - column) * bytes_of(target.dtype);
      schedule.runs.push_back({{target, column}, bytes, first_term, std::ssize(open)});
      std::erase_if(open, [&](const Block& b) { return b.out.column + b.length == stop; });
    }
  }
  return schedule;
}

template <class T>
void add_terms(const Run& run, const Strip* terms, int64_t row) {
  const int64_t length = run.bytes / sizeof(T);
  for (int64_t at = 0; at < length; at += kLanes<T>) {
    Vec<T> sum{};
    for (int64_t term = 0; term < run.count; ++term) {
      const auto* from = reinterpret_cast<const T*>(terms[term].row(row));
      sum += load_before(from + at, from + length);
    }
    store_first(reinterpret_cast<T*>(run.target.row(row)) + at, sum, length - at);
  }
}

}  // namespace

JO_CPU_KERNEL(regroup_v1) {
  const Regroup args(call);
  const std::vector<Block> blocks = validated_blocks(args);
  if (args.sources[0].rows == 0) return;
  const Schedule schedule = make_schedule(args, blocks);
  const auto add = args.transposed ? dispatch_float(args.sources[0].as_reals().dtype,
                                                    []<class T>(T) { return &add_terms<T>; })
                                   : nullptr;
  int64_t row_bytes = 0;
  for (const Matrix& target : args.targets) row_bytes += target.row_bytes();
  const bool streams = args.sources[0].rows * row_bytes >= kLeastStreamedBytes;
  parallel_for(pool, args.sources[0].rows, grain_for(row_bytes), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (const Run& run : schedule.runs) {
        const Strip* terms = schedule.terms.data() + run.first_term;
        if (run.count == 1) {
          // The blocks of a row come in no order that the processor could foresee.
          prefetch_element(terms->row(row), terms->row_bytes, lesser(run.bytes, 16 * kCacheLine));
          char* to = run.target.row(row);
          if (streams && is_whole_lines(to, run.bytes)) {
            stream_lines(to, terms->row(row), run.bytes);
          } else {
            copy_bytes(to, terms->row(row), run.bytes);
          }
        } else if (run.count == 0) {
          memset(run.target.row(row), 0, run.bytes);
        } else {
          add(run, terms, row);
        }
      }
    }
  });
}

}  // namespace jagged::cpu
