// Sorts the ids, and then sums each row's gradient and takes its step at once.
#include "kernels/embedding/update.h"
#include "kernels/embedding/uses_cpu.h"
#include "kernels/shared/passes_cpu.h"

namespace jagged::cpu {
namespace {

constexpr int64_t kUsesAhead = 16, kRowsAhead = 8, kMostPrefetched = 8 * kCacheLine;

// Sums the terms of keys begin:end. `out` has room for whole vectors.
template <class A>
JO_SHARED void sum_terms(const Uses& uses, std::span<const uint64_t> keys, int64_t begin,
                         int64_t end, int64_t width, A* out) {
  constexpr int64_t kCount = kLanes<A>;
  const int64_t ahead = end + kUsesAhead <= std::ssize(keys) ? kUsesAhead : 0;
  int64_t column = 0;
  const auto strips = [&]<int kVectors>() JO_INLINE {
    for (; width - column > (kVectors - 1) * kCount; column += kVectors * kCount) {
      const int64_t last_count = width - column - (kVectors - 1) * kCount;
      Vec<A> sums[kVectors] = {};
      for (int64_t i = begin; i < end; ++i) {
        const auto coming = reinterpret_cast<const A*>(uses.term_of(keys[i + ahead]).row);
        prefetch_element(coming, column, kVectors * kVectorBytes);
        const Term& term = uses.term_of(keys[i]);
        const A *row = reinterpret_cast<const A*>(term.row) + column, scale = A(term.scale);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          sums[v] += load_part(row + v * kCount, v < kVectors - 1 ? kCount : last_count) * scale;
        }
      }
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) store(out + column + v * kCount, sums[v]);
    }
  };
  if constexpr (kVectorBytes < 64) strips.template operator()<8>();
  strips.template operator()<4>();
  strips.template operator()<2>();
  strips.template operator()<1>();
}

// One row's step. `gradient` ends in zeros, up to a whole vector.
template <class T>
JO_SHARED void take_step(const Rule<Accum<T>>& rule, const Trained& own, int64_t row,
                         const Accum<T>* gradient) {
  using A = Accum<T>;
  constexpr int64_t kCount = kLanes<T>;
  const int64_t width = own.table.width;
  T* const weights = reinterpret_cast<T*>(own.table.row(row));
  A *const means = reinterpret_cast<A*>(own.means.row(row)), *const squares = reinterpret_cast<A*>(
                                                                 own.squares.row(row));
  A rate = rule.rate;
  const bool is_rowwise = rule.optimizer == Optimizer::kRowwiseAdagrad;
  if (is_rowwise) {
    Vec<A> total{};
    for (int64_t at = 0; at < width; at += kCount)
      total += load(gradient + at) * load(gradient + at);
    rate = rule.row_rate(*squares += sum_of_lanes(total) / static_cast<A>(width));
  }
  const bool has_squares = squares && !is_rowwise;
  [[maybe_unused]] const uint32_t seed = rule.row_seed(own.number, row);
  for (int64_t at = 0; at < width; at += kCount) {
    const int64_t count = width - at;
    Vec<A> mean = means ? load_part(means + at, count) : Vec<A>{};
    Vec<A> square = has_squares ? load_part(squares + at, count) : Vec<A>{};
    Vec<A> stepped =
        rule.stepped(load_part(weights + at, count), load(gradient + at), rate, mean, square);
    if constexpr (kIsHalf<T>) {
      const auto columns = lane_numbers<uint32_t>() + static_cast<uint32_t>(at);
      stepped = randomly_rounded<T>(stepped, rule.noise(seed, columns));
    }
    store_first(weights + at, stepped, count);
    if (means) store_first(means + at, mean, count);
    if (has_squares) store_first(squares + at, square, count);
  }
}

// A task's room for one gradient: in the dtype of the sums, in double, and in that of the step.
struct Room {
  double *sums, *totals, *narrowed;
};

template <class A>
__attribute__((noinline)) void sum_many(const Uses& uses, std::span<const uint64_t> keys,
                                        int64_t begin, int64_t end, int64_t width, Room room) {
  A* const sums = reinterpret_cast<A*>(room.sums);
  std::fill_n(room.totals, width, 0);
  for (; begin < end; begin += kPieceRows) {
    sum_terms(uses, keys, begin, lesser(end, begin + kPieceRows), width, sums);
    for (int64_t i = 0; i < width; ++i) room.totals[i] += sums[i];
  }
  std::copy_n(room.totals, width, sums);
}

template <class A, class T>
void update_part(const Uses& uses, const Part& part, const EmbeddingUpdate& args, Room room) {
  const Trained own = args.trained[part.table];
  const Rule<Accum<T>> rule(args.settings);
  const int64_t width = own.table.width;
  uint64_t* starts;
  const std::span<const uint64_t> keys = uses.sorted(part, starts);
  int64_t rows = 0;
  for (int64_t i = 0, before = -1; i < std::ssize(keys); ++i) {
    starts[rows] = i;
    rows += std::exchange(before, uses.row_of(keys[i])) != uses.row_of(keys[i]);
  }
  const auto prefetch = [](const Table& array, int64_t row) JO_INLINE {
    prefetch_lines(address_of(array, row),
                   lesser(array.width * array.column_stride, kMostPrefetched));
  };
  A* const sums = reinterpret_cast<A*>(room.sums);
  auto* const gradient =
      reinterpret_cast<Accum<T>*>(sizeof(A) > sizeof(Accum<T>) ? room.narrowed : room.sums);
  for (int64_t i = 0; i < rows; ++i) {
    const int64_t coming = uses.row_of(keys[starts[lesser(i + kRowsAhead, rows - 1)]]);
    prefetch(own.table, coming);
    if (own.squares.data) prefetch(own.squares, coming);
    if (own.means.data) prefetch(own.means, coming);
    const int64_t begin = starts[i], end = i + 1 < rows ? starts[i + 1] : keys.size();
    if (end - begin > kPieceRows) {
      sum_many<A>(uses, keys, begin, end, width, room);
    } else {
      sum_terms(uses, keys, begin, end, width, sums);
    }
    if constexpr (sizeof(A) > sizeof(Accum<T>)) std::copy_n(sums, width, gradient);
    take_step<T>(rule, own, uses.row_of(keys[begin]), gradient);
  }
}

}  // namespace

JO_CPU_KERNEL(embedding_update_v1) {
  const EmbeddingUpdate args(call);
  args.expect_distinct();
  const Uses uses(pool, args.bags, args.cotangent);
  const int64_t tasks = std::ssize(uses.parts());
  const int64_t each = ceil_div(args.bags.widest(), kCacheLine) * kCacheLine;
  const Scratch<double> rooms(tasks * 3 * each);

  // Nothing fails from here on.
  SerialPool serial;
  const bool is_small = args.bags.indices.size * (args.bags.widest() + 16) * 8 < kTaskBytes;
  parallel_tasks(is_small ? serial : pool, tasks, [&](int64_t task) {
    const Part& part = uses.parts()[task];
    double* const first = rooms.data() + task * 3 * each;
    std::fill_n(first, 3 * each, 0);
    if (args.bags.tables[part.table].width == 0) return;
    dispatch_sums(args.bags, [&]<class A>(A) {
      dispatch_float(call.tables[part.table].dtype, [&]<class T>(T) {
        if constexpr (sizeof(T) <= sizeof(A)) {
          update_part<A, T>(uses, part, args, {first, first + each, first + 2 * each});
        }
      });
    });
  });
  ++*args.settings.step;
}

}  // namespace jagged::cpu
