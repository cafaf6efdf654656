// A block's tile of positions in shared memory, and the steps that it takes on it.
//
// Each of the block's walkers takes a short run of the tile. A walker is a few neighbouring
// threads, one for each pack of columns. What is open where a run ends is merged across the block
// by a tree that keeps row order. The cuts follow from shapes and offsets alone, so results are the
// same every time.
#pragma once

#include <bit>

#include "kernels/shared/ordering_cuda.cuh"
#include "kernels/shared/readers_cuda.cuh"

namespace jagged::cuda {

template <class State, int kCount>
struct alignas(lesser<size_t>(16, word_bytes(sizeof(State) * kCount))) States {
  State of[kCount];

  JO_DEVICE const State& operator[](int i) const { return of[i]; }

  template <class Values>
  JO_DEVICE void push(const Values& values) {
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) of[i].push(values[i]);
  }

  JO_DEVICE States then(const States& later) const {
    States both = *this;
    JO_UNROLL
    for (int i = 0; i < kCount; ++i) both.of[i].merge(later.of[i]);
    return both;
  }
};

// The columns that a thread takes: 16 bytes of a row, unless their states would be too large.
template <class State, class Reader>
inline constexpr int kColumnsAtOnce = lesser<int>(
    kPackSize<typename Reader::Element>, std::bit_floor(greater<size_t>(1, 32 / sizeof(State))));

// Four blocks on an SM, so that some load while others work, leave a thread 64 registers. Large
// states need more.
template <class State, class Reader>
inline constexpr int kSweepBlocks = lesser(Reader::kMostBlocks, sizeof(State) > 8 ? 2 : 4);

struct Tiling {
  int64_t packs;
  unsigned strips;  // Blocks side by side, for wide rows.
  int lanes, walkers, run, rows;
  int labels_at, places_at, shared_bytes;

  Tiling(int64_t packs, int staged_bytes, int place_bytes) : packs(packs) {
    constexpr int kTileBytes =
        46 << 10;  // With the static arrays, a quarter of what an H100's SM has.
    strips = static_cast<unsigned>(greater<int64_t>(1, ceil_div(packs, kWarpSize)));
    lanes = static_cast<int>(greater<int64_t>(1, ceil_div(packs, int64_t{strips})));
    walkers = kBlockThreads / lanes;
    const int row_bytes = lanes * staged_bytes + sizeof(int64_t) + place_bytes;
    // Runs of an odd length start in different banks.
    run = greater(0, lesser(32, kTileBytes / (walkers * row_bytes)) - 1) | 1;
    rows = walkers * run;
    labels_at = ceil_div(rows * lanes * staged_bytes, 16) * 16;
    places_at = labels_at + rows * sizeof(int64_t);
    shared_bytes = places_at + rows * place_bytes;
  }
};

// A whole block calls each method that is said to be a barrier.
template <int kCount, class State, class Reader>
class SweptTile {
  using Staged = typename Reader::template Staged<kCount>;
  using Place = typename Reader::Place;
  using Result = Pack<typename Reader::Element, kCount>;
  static constexpr bool kLocates = !std::is_same_v<Place, int64_t>;

 public:
  using Open = States<State, kCount>;

  static Tiling tiling_for(const Ordering& ordering, int64_t width) {
    return {width / kCount, sizeof(Staged),
            kLocates || ordering.order.data ? int{sizeof(Place)} : 0};
  }

  JO_DEVICE SweptTile(const Ordering& ordering, const Tiling& tiling, const Reader& reader)
      : walker(threadIdx.x / tiling.lanes),
        lane(threadIdx.x - walker * tiling.lanes),
        pack(blockIdx.x % tiling.strips * tiling.lanes + lane),
        ordering_(ordering),
        tiling_(tiling),
        reader_(reader) {
    for (int i = threadIdx.x; i < tiling.rows; i += kBlockThreads) labels()[i] = -1;
  }

  const int walker, lane;
  const unsigned pack;

  JO_DEVICE bool has_columns() const { return walker < tiling_.walkers && pack < tiling_.packs; }
  JO_DEVICE int64_t column() const { return int64_t{pack} * kCount; }

  // The walker's run, among the positions that were loaded.
  JO_DEVICE int run_begin() const { return walker * tiling_.run; }
  JO_DEVICE int run_end() const {
    return has_columns() ? lesser(run_begin() + tiling_.run, size_) : 0;
  }

  // Starts to load as many of the positions begin:end as fit. It is a barrier.
  JO_DEVICE void start_loading(int64_t begin, int64_t end) {
    size_ = static_cast<int>(lesser<int64_t>(tiling_.rows, end - begin));
    __syncthreads();
    if (has_places()) {
#pragma unroll 2
      for (int i = threadIdx.x; i < size_; i += kBlockThreads) {
        places()[i] = reader_.locate(ordering_.row(begin + i));
      }
      __syncthreads();
    }
    for_own_rows(begin, [&](Staged* slot, const Place& place) {
      reader_.template stage<kCount>(slot, place, column());
    });
    commit_copies();
  }

  // It is a barrier.
  JO_DEVICE void finish_loading() const {
    wait_for_copies();
    __syncthreads();
  }

  // Labels the last position of each segment that ends in begin:end. `segment` holds `begin`, and
  // the one that is returned holds `end`. It is a barrier, and needs one before it.
  JO_DEVICE int64_t label(const Starts& starts, int64_t segment, int64_t begin, int64_t end) const {
    JO_NO_UNROLL
    for (int round = 0; round < 3 + tiling_.rows / (kBlockThreads / 2); ++round) {
      const int64_t own = segment + threadIdx.x;
      const int64_t last = own < starts.size - 1 ? starts[own + 1] : INT64_MAX;
      if (last <= end && last > greater(begin, starts[own])) labels()[last - 1 - begin] = own;
      const int passed = __syncthreads_count(last <= end);
      segment += passed;
      if (passed < kBlockThreads) return segment;
    }
    // Nearly all segments here are empty, so each position looks for its own.
    const int64_t after = last_start_between(starts, segment, starts.size - 1, end);
    JO_NO_UNROLL
    for (int64_t position = greater(begin, starts[segment]) + threadIdx.x; position < end;
         position += kBlockThreads) {
      const int64_t own = last_start_between(starts, segment, after, position);
      if (starts[own + 1] == position + 1) labels()[position - begin] = own;
    }
    __syncthreads();
    return after;
  }

  // The segment that ends with position `i`, or else one that is earlier than all in this tile.
  JO_DEVICE int64_t label_of(int i) const { return labels()[i]; }

  JO_DEVICE auto values(int i) const {
    const auto staged = bit_cast<Staged>(*reinterpret_cast<const Word<sizeof(Staged)>*>(slot(i)));
    return reader_.template values<kCount>(staged, kLocates ? places()[i] : Place{}, column());
  }

  // Where the walker's run goes on after its last label. `first_segment` is the tile's.
  JO_DEVICE int tail_begin(int64_t first_segment) const {
    int i = greater(run_begin(), run_end());
    while (i > run_begin() && label_of(i - 1) < first_segment) --i;
    return i;
  }

  // Where the first segment from `i` on ends. One does, within the run.
  JO_DEVICE int segment_end(int i, int64_t first_segment) const {
    while (label_of(i) < first_segment) ++i;
    return i + 1;
  }

  JO_DEVICE Open fold(int begin, int end, Open states = {}) const {
    JO_NO_UNROLL
    for (int i = begin; i < end; ++i) states.push(values(i));
    return states;
  }

  // Merges the runs from their `tail_begin` on. It is a barrier, and needs one before it.
  JO_DEVICE void merge_tails(int tail_begin) const {
    merge_runs(fold(tail_begin, run_end()), tail_begin > run_begin());
  }

  // Gives each walker's `own` states, which are those after its last label if it `has_label`, to
  // `open_after`. It is a barrier, and needs one before it.
  JO_DEVICE void merge_runs(Open own, bool has_label) const {
    int labeller = has_label ? walker : -1;
    JO_NO_UNROLL
    for (int distance = 1;; distance *= 2) {
      opens()[threadIdx.x] = own;
      labellers()[threadIdx.x] = labeller;
      const bool reaches = has_columns() && labeller < 0 && walker >= distance;
      if (!__syncthreads_or(reaches)) return;
      if (reaches) {
        own = opens()[threadIdx.x - distance * tiling_.lanes].then(own);
        labeller = labellers()[threadIdx.x - distance * tiling_.lanes];
      }
      __syncthreads();
    }
  }

  // The states of the segment that is open after the run of walker `number`, which may be -1.
  // `earlier` are those that were open before the tile.
  JO_DEVICE Open open_after(int number, const Open& earlier) const {
    if (number < 0) return earlier;
    const Open states = shared_states(number);
    return last_labeller(number) < 0 ? earlier.then(states) : states;
  }

  // The last walker up to `number` whose run has a label, or -1.
  JO_DEVICE int last_labeller(int number) const {
    return number < 0 ? -1 : labellers()[number * tiling_.lanes + lane];
  }

  JO_DEVICE Open& shared_states(int number) const { return opens()[number * tiling_.lanes + lane]; }

  // The states of positions begin:end, which lie in one segment. It is a barrier.
  JO_DEVICE Open fold_positions(int64_t begin, int64_t end) {
    Open states{};
    JO_NO_UNROLL
    for (; begin < end; begin += tiling_.rows) {
      start_loading(begin, end);
      finish_loading();
      merge_tails(run_begin());
      states = open_after(tiling_.walkers - 1, states);
    }
    return states;
  }

  // A result takes the place of its row, until `write_results`.
  JO_DEVICE void set_result(int i, const Result& result) const {
    using W = Word<sizeof result>;
    *reinterpret_cast<W*>(slot(i)) = bit_cast<W>(result);
  }

  // For the tile that was loaded from `begin`. It is a barrier.
  JO_DEVICE void write_results(int64_t begin, typename Reader::Element* out) const {
    __syncthreads();
    for_own_rows(begin, [&](Staged* slot, int64_t row) {
      store(out + (row * tiling_.packs + pack) * kCount,
            load<kCount>(reinterpret_cast<typename Reader::Element*>(slot)));
    });
  }

  JO_DEVICE void write_zeros(int64_t begin, int64_t end, typename Reader::Element* out) const {
    JO_NO_UNROLL
    for (int64_t i = begin + walker; has_columns() && i < end; i += tiling_.walkers) {
      store(out + (ordering_.row(i) * tiling_.packs + pack) * kCount, Result{});
    }
  }

 private:
  // Neighbouring walkers move neighbouring rows.
  template <class Body>
  JO_DEVICE void for_own_rows(int64_t begin, const Body& body) const {
    if (!has_columns()) return;
    if (has_places()) {
#pragma unroll 2
      for (int i = walker; i < size_; i += tiling_.walkers) body(slot(i), places()[i]);
    } else if constexpr (!kLocates) {
      const int step = ordering_.mirrored ? -tiling_.walkers : tiling_.walkers;
      int64_t row = ordering_.unmirrored(begin + walker);
#pragma unroll 2
      for (int i = walker; i < size_; i += tiling_.walkers, row += step) body(slot(i), row);
    }
  }

  JO_DEVICE bool has_places() const { return kLocates || ordering_.order.data; }
  JO_DEVICE Staged* slot(int i) const {
    return dynamic_shared<Staged>() + i * tiling_.lanes + lane;
  }
  JO_DEVICE int64_t* labels() const {
    return reinterpret_cast<int64_t*>(dynamic_shared<char>() + tiling_.labels_at);
  }
  JO_DEVICE Place* places() const {
    return reinterpret_cast<Place*>(dynamic_shared<char>() + tiling_.places_at);
  }
  static JO_DEVICE Open* opens() {
    __shared__ Uninitialized<Open, kBlockThreads> states;
    return &states[0];
  }
  static JO_DEVICE int16_t* labellers() {
    __shared__ int16_t numbers[kBlockThreads];
    return numbers;
  }

  const Ordering& ordering_;
  const Tiling& tiling_;
  const Reader& reader_;
  int size_ = 0;
};

}  // namespace jagged::cuda
