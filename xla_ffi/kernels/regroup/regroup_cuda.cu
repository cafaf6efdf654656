// The routes are on the device, so small launches first turn them into a list of terms for each
// column of the targets. Columns are numbered across all ins, and across all outs.
#include "kernels/regroup/signatures.h"
#include "kernels/shared/convert_cuda.cuh"

namespace jagged::cuda {
namespace {

using Number = unsigned long long;
constexpr Number kNothing = ~Number{0};

struct Tensor {
  char* data;
  int64_t width, first_column, stride;
  DType dtype;
  int number_bytes;
};

struct Tensors {
  Tensor* all;
  int64_t count, columns;

  JO_DEVICE int64_t operator[](int64_t tensor) const { return all[tensor].width; }
  JO_DEVICE int64_t number_of(Place place) const {
    return all[place.tensor].first_column + place.column;
  }

  JO_DEVICE Tensor holding(int64_t column) const {
    int64_t low = 0, high = count - 1;
    while (low < high) {
      const int64_t middle = (low + high + 1) >> 1;
      if (all[middle].first_column <= column) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return all[low];
  }
};

// Tensors reach the device as a kernel's arguments, which a captured graph keeps.
struct SomeTensors {
  static constexpr int kMost = 96;
  Tensor tensors[kMost];
  int64_t first, count;
};

__global__ void keep_tensors(const SomeTensors some, Tensor* all, Index shapes, Faults faults) {
  if (threadIdx.x >= some.count) return;
  const int64_t number = some.first + threadIdx.x;
  all[number] = some.tensors[threadIdx.x];
  faults.record(check_width(shapes, number, all[number].width));
}

Tensors upload(Stream& stream, const std::vector<Matrix>& matrices, const Index& shapes,
               const std::string& name) {
  Tensors tensors{stream.scratch<Tensor>(shapes.size), shapes.size, 0};
  const Faults faults = stream.faults(name);
  for (SomeTensors some{}; some.first < tensors.count; some.first += some.count) {
    some.count = lesser<int64_t>(SomeTensors::kMost, tensors.count - some.first);
    for (int64_t i = 0; i < some.count; ++i) {
      const Matrix& matrix = matrices[some.first + i];
      some.tensors[i] = {matrix.as<char>(), matrix.width,
                         tensors.columns,   matrix.stride_bytes(),
                         matrix.dtype,      static_cast<int>(bytes_of(matrix.dtype))};
      tensors.columns += matrix.width;
    }
    stream.launch(keep_tensors, {1, SomeTensors::kMost}, some, tensors.all, shapes, faults);
  }
  return tensors;
}

// A column of a source. At most one block holds an out column, so that number names the term.
struct Term {
  const char* data;
  int64_t stride;
  Number next;
};

struct Schedule {
  Index routes;
  Tensors ins, outs;
  bool transposed;
  int element_bytes;
  Number* owners;       // For each out column, the first row of the routes that holds it.
  Number* first_terms;  // For each column of the targets.
  Number* is_packed;    // Made 0 by any block that does not start and end at a pack.
  Term* terms;
  DType* dtypes;  // Those of the terms, if they are mixed.
  Faults faults;

  // A bad block moves nothing.
  JO_DEVICE Block block(int64_t row) const {
    if (row * Block::kRouteColumns >= routes.size) return {};
    const Block block = Block::read(routes, row);
    Fault fault = block.check(row, block.in, ins, ins.count);
    if (!fault) fault = block.check(row, block.out, outs, outs.count);
    return faults.record(fault) ? Block{} : block;
  }
};

// This and the next kernel give a warp to each row of the routes.
__global__ void __launch_bounds__(kBlockThreads) claim_columns(Schedule schedule) {
  const int64_t row = global_thread() / kWarpSize;
  const Block block = schedule.block(row);
  if (block.length == 0) return;
  const int64_t bits = block.in.column | block.out.column | block.length;
  if (lane_index() == 0 && bits * schedule.element_bytes % 16 != 0) {
    atomicExch(schedule.is_packed, Number{0});
  }
  Number* owners = schedule.owners + schedule.outs.number_of(block.out);
  for (int64_t i = lane_index(); i < block.length; i += kWarpSize) {
    atomicMin(&owners[i], static_cast<Number>(row));
  }
}

__global__ void __launch_bounds__(kBlockThreads) link_terms(Schedule schedule) {
  const int64_t row = global_thread() / kWarpSize;
  const Block block = schedule.block(row);
  if (block.length == 0) return;
  const Place from = schedule.transposed ? block.out : block.in;
  const Tensor source = (schedule.transposed ? schedule.outs.all : schedule.ins.all)[from.tensor];
  const int64_t out = schedule.outs.number_of(block.out);
  const int64_t target = schedule.transposed ? schedule.ins.number_of(block.in) : out;
  int64_t overlap = block.length;
  for (int64_t i = lane_index(); i < block.length; i += kWarpSize) {
    if (schedule.owners[out + i] != static_cast<Number>(row)) {
      overlap = lesser(overlap, i);
      continue;
    }
    const Number next = atomicExch(&schedule.first_terms[target + i], static_cast<Number>(out + i));
    schedule.terms[out + i] = {source.data + (from.column + i) * source.number_bytes, source.stride,
                               next};
    if (schedule.dtypes) schedule.dtypes[out + i] = source.dtype;
  }
  overlap = warp_reduce(overlap, [](int64_t a, int64_t b) { return lesser(a, b); });
  if (overlap < block.length) {
    schedule.faults.record({Fault::kOverlap, row, block.out.column + overlap, 0});
  }
}

constexpr int kRowsAtOnce = 4;

struct Moves {
  Tensors targets;
  const Number *first_terms, *is_packed;
  const Term* terms;
  int64_t rows;
  bool widths_pack;

  // Lists are linked in any order, so sums take their terms by number to give the same bits.
  JO_DEVICE Number lowest_term(Number first, Number from) const {
    Number lowest = kNothing;
    for (Number term = first; term != kNothing; term = terms[term].next) {
      if (term >= from) lowest = lesser(lowest, term);
    }
    return lowest;
  }
};

// Writes kCount values of T in a few rows. An element is kReals of them.
template <class T, int kReals, int kCount>
JO_DEVICE void move_pack(const Moves& moves, int64_t first_row, int64_t column) {
  const int rows = static_cast<int>(lesser<int64_t>(kRowsAtOnce, moves.rows - first_row));
  Pack<T, kCount> held[kRowsAtOnce] = {};
  const auto read = [&](const Term term) {
    JO_UNROLL
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const char* from = term.data + (first_row + r) * term.stride;
      if (r < rows) held[r] = load<kCount>(reinterpret_cast<const T*>(from));
    }
  };
  const Number first = moves.first_terms[column];
  if (first != kNothing && moves.terms[first].next == kNothing) {
    read(moves.terms[first]);
  } else if (first != kNothing) {
    Accum<T> sums[kRowsAtOnce][kCount] = {};
    for (Number term = 0; (term = moves.lowest_term(first, term)) != kNothing; ++term) {
      read(moves.terms[term]);
      JO_UNROLL
      for (int i = 0; i < kRowsAtOnce * kCount; ++i) {
        sums[i / kCount][i % kCount] += held[i / kCount][i % kCount];
      }
    }
    JO_UNROLL
    for (int i = 0; i < kRowsAtOnce * kCount; ++i) {
      held[i / kCount].set(i % kCount, sums[i / kCount][i % kCount]);
    }
  }
  const Tensor target = moves.targets.holding(column);
  T* to = reinterpret_cast<T*>(target.data) +
          (first_row * target.width + column - target.first_column) * kReals;
  JO_UNROLL
  for (int r = 0; r < kRowsAtOnce; ++r) {
    if (r < rows) store(to + r * target.width * kReals, held[r]);
  }
}

// The grid has a thread for each pack. If the routes allow no packs, each takes several elements.
template <class T, int kReals>
__global__ void __launch_bounds__(kBlockThreads) move_columns(Moves moves) {
  const bool packed = moves.widths_pack && *moves.is_packed;
  const int step = packed ? kPackSize<T> / kReals : 1;
  const int64_t units = moves.targets.columns / step;
  const int64_t items = units * ceil_div(moves.rows, kRowsAtOnce);
  for (int64_t item = global_thread(); item < items; item += int64_t{gridDim.x} * kBlockThreads) {
    const int64_t group = item / units, column = (item - group * units) * step;
    if (packed) {
      move_pack<T, kReals, kPackSize<T>>(moves, group * kRowsAtOnce, column);
    } else {
      move_pack<T, kReals, kReals>(moves, group * kRowsAtOnce, column);
    }
  }
}

// For floats of several dtypes. A thread takes one column of a few rows.
__global__ void __launch_bounds__(kBlockThreads) convert_columns(Moves moves, const DType* dtypes) {
  const int64_t group = global_thread() / moves.targets.columns;
  const int64_t column = global_thread() - group * moves.targets.columns;
  const Tensor target = moves.targets.holding(column);
  char* to = target.data + (column - target.first_column) * target.number_bytes;
  const Number first = moves.first_terms[column];
  const bool is_single = first != kNothing && moves.terms[first].next == kNothing;
  const int64_t end = lesser(moves.rows, (group + 1) * kRowsAtOnce);
  for (int64_t row = group * kRowsAtOnce; row < end; ++row) {
    double sum = is_single ? -0.0 : 0.0;
    for (Number term = 0; (term = moves.lowest_term(first, term)) != kNothing; ++term) {
      sum += read_float(moves.terms[term].data + row * moves.terms[term].stride, dtypes[term]);
    }
    write_float(to + row * target.stride, target.dtype, sum);
  }
}

// A single term is copied bit for bit, so only a sum cares what its elements are.
auto kernel_for(DType dtype) {
  if (dtype == DType::kBFloat16) return move_columns<BFloat16, 1>;
  if (dtype == DType::kComplex64) return move_columns<float, 2>;
  switch (bytes_of(dtype)) {
    case 1:
      return move_columns<uint8_t, 1>;
    case 2:
      return move_columns<Float16, 1>;
    case 4:
      return move_columns<float, 1>;
    case 8:
      return move_columns<double, 1>;
    default:
      return move_columns<double, 2>;
  }
}

bool widths_pack(const std::vector<Matrix>& matrices) {
  for (const Matrix& matrix : matrices) {
    if (matrix.row_bytes() % 16 != 0) return false;
  }
  return true;
}

}  // namespace

JO_CUDA_KERNEL(regroup_v1) {
  const Regroup args(call);
  const Matrix& like = args.sources[0];
  const Tensors ins = upload(stream, args.ins(), args.in_shapes, args.op + ": in_shapes");
  const Tensors outs = upload(stream, args.outs(), args.out_shapes, args.op + ": out_shapes");
  const Tensors& targets = args.transposed ? ins : outs;
  const int64_t count = 1 + outs.columns + targets.columns, bytes = bytes_of(like.dtype);
  Number* numbers = stream.scratch<Number>(count);
  stream.set_bytes(numbers, 0xff, count * sizeof(Number));
  const Schedule schedule{.routes = args.routes,
                          .ins = ins,
                          .outs = outs,
                          .transposed = args.transposed,
                          .element_bytes = static_cast<int>(bytes),
                          .owners = numbers + 1,
                          .first_terms = numbers + 1 + outs.columns,
                          .is_packed = numbers,
                          .terms = stream.scratch<Term>(outs.columns),
                          .dtypes = args.is_mixed ? stream.scratch<DType>(outs.columns) : nullptr,
                          .faults = stream.faults(args.op + ": permutes")};
  const Grid warp_for_each_row{ceil_div(args.blocks() * kWarpSize, kBlockThreads)};
  stream.launch(claim_columns, warp_for_each_row, schedule);
  stream.launch(link_terms, warp_for_each_row, schedule);

  const Moves moves{targets,   schedule.first_terms,
                    numbers,   schedule.terms,
                    like.rows, widths_pack(args.sources) && widths_pack(args.targets)};
  if (args.is_mixed) {
    const int64_t threads = targets.columns * ceil_div(like.rows, kRowsAtOnce);
    return stream.launch(convert_columns, {ceil_div(threads, kBlockThreads)}, moves,
                         schedule.dtypes);
  }
  const int64_t packs = ceil_div(targets.columns * bytes, 16) * ceil_div(like.rows, kRowsAtOnce);
  stream.launch(kernel_for(like.dtype), {ceil_div(packs, kBlockThreads)}, moves);
}

}  // namespace jagged::cuda
