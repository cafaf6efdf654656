// The result is cut into tiles that fit the cache. Ranges are cut at the tiles' edges and listed by
// tile, and each tile is summed by one thread and written once.
#include "kernels/rows/sum_ranges.h"

#include "kernels/checks_cpu.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

constexpr int64_t kTile = 4096;  // Elements.
// Up to this many terms, a float32 sum is well within the accuracy promised.
constexpr int64_t kFewPieces = 256;

struct Piece {
  int64_t from;       // In `values`.
  int32_t to, count;  // In the tile.
};

class Pieces {
 public:
  Pieces(const SumRanges& args, int64_t tiles) : bounds_(tiles + 2) {
    for_each(args, [&](int64_t tile, const Piece&) { ++bounds_[tile + 2]; });
    for (int64_t i = 2; i < tiles + 2; ++i) bounds_[i] += bounds_[i - 1];
    pieces_ = Scratch<Piece>(bounds_.back());
    for_each(args, [&](int64_t tile, const Piece& piece) { pieces_[bounds_[tile + 1]++] = piece; });
  }

  const Piece* begin(int64_t tile) const { return pieces_.data() + bounds_[tile]; }
  const Piece* end() const { return pieces_.data() + bounds_.back(); }

 private:
  template <class Visit>
  static void for_each(const SumRanges args, const Visit& visit) {
    const int64_t width = args.out.width;
    for (int64_t range = 0; range < args.starts.size; ++range) {
      const int64_t start = args.starts[range], first = args.offsets[range];
      const int64_t length = args.offsets[range + 1] - first;
      throw_if(args.name, args.check_range(range, start, length));
      uint64_t to = start * width;
      for (int64_t from = first * width, left = length * width; left > 0;) {
        const int64_t place = to % kTile, count = lesser(left, kTile - place);
        visit(to / kTile, Piece{from, static_cast<int32_t>(place), static_cast<int32_t>(count)});
        from += count, to += count, left -= count;
      }
    }
  }

  std::vector<int64_t> bounds_;
  Scratch<Piece> pieces_;
};

template <class T, class Sum>
void sum_tile(const SumRanges& args, const Pieces& pieces, int64_t tile) {
  using Sums = typename VectorOf<Sum, kLanes<T>>::type;
  const T* values = args.values.as<T>();
  const T* values_end = values + args.values.rows * args.values.width;
  const int64_t size = lesser(kTile, args.out.rows * args.out.width - tile * kTile);
  alignas(kCacheLine) Sum sums[kTile + kLanes<T>];
  memset(sums, 0, (size + kLanes<T>)*sizeof(Sum));
  const auto add = [](Sum* to, Vec<T> terms) {
    Sums total;
    memcpy(&total, to, sizeof total);
    total += __builtin_convertvector(terms, Sums);
    memcpy(to, &total, sizeof total);
  };
  constexpr int64_t kAhead = 8;
  const Piece *last = pieces.begin(tile + 1), *last_of_all = pieces.end();
  for (const Piece* piece = pieces.begin(tile); piece < last; ++piece) {
    if (last_of_all - piece > kAhead) prefetch_element(values, piece[kAhead].from, 2 * kCacheLine);
    const T* from = values + piece->from;
    Sum* to = sums + piece->to;
    int64_t left = piece->count;
    for (; left > kLanes<T>; left -= kLanes<T>, from += kLanes<T>, to += kLanes<T>) {
      add(to, load(from));
    }
    const auto is_inside = lane_numbers<T>() < static_cast<Accum<T>>(left);
    add(to, is_inside ? load_before(from, values_end) : Vec<T>{});
  }
  T* out = args.out.as<T>() + tile * kTile;
  for (int64_t i = 0; i < size; i += kLanes<T>) {
    Sums total;
    memcpy(&total, sums + i, sizeof total);
    store_first(out + i, __builtin_convertvector(total, Vec<T>), size - i);
  }
}

}  // namespace

JO_CPU_KERNEL(sum_ranges_v1) {
  const SumRanges args(call);
  validate_offsets(pool, args.offsets, args.values.rows, args.name);
  const int64_t tiles = ceil_div(args.out.rows * args.out.width, kTile);
  const Pieces pieces(args, tiles);
  dispatch_float(args.out.dtype, [&]<class T>(T) {
    parallel_for(pool, tiles, grain_for(kTile * sizeof(T)), [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        const bool is_few = pieces.begin(tile + 1) - pieces.begin(tile) <= kFewPieces;
        (is_few ? sum_tile<T, Accum<T>> : sum_tile<T, double>)(args, pieces, tile);
      }
    });
  });
}

}  // namespace jagged::cpu
