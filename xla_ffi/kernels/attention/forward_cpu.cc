#include "kernels/attention/blocks_cpu.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

constexpr int64_t kQueryBlock = 256, kKeyBlock = 96;

// Keys whose blocks are added up in A. Such runs are added in double.
constexpr int64_t kLongestRun = 128 * kKeyBlock;

// Attends with a block of queries, passing once over their keys with an online softmax.
template <class A>
class Attender {
 public:
  explicit Attender(const Attention& args) : args_(args) {}

  void attend(const AttentionSegment& segment, int64_t head, int64_t first) {
    const int64_t count = lesser(kQueryBlock, segment.queries() - first);
    if (count <= 0) return;
    staged_.read(query_heads(args_.q, segment, head), first, count, static_cast<A>(args_.scale));
    queries_.pack(staged_, count);
    sums_.zero(count, args_.v.width);
    std::fill_n(peaks_, whole_vectors<A>(count), lowest_peak<A>());
    std::fill_n(totals_, whole_vectors<A>(count), A{});
    const int64_t seen = segment.keys_seen_by(first + count - 1);
    for (int64_t key = 0; key < seen; key += kKeyBlock) {
      const int64_t keys = lesser(kKeyBlock, seen - key);
      keys_.read_as(args_.q.dtype, key_heads(args_.k, segment, head), key, keys);
      values_.read_as(args_.q.dtype, key_heads(args_.v, segment, head), key, keys);
      for (int64_t query = 0; query < count; query += kPanel<A>) {
        const Sight<A> sight(segment, first + query, lesser(kPanel<A>, count - query), key, keys);
        if (sight.seen_by_some > 0) add_keys(query, sight);
      }
      const int64_t done = key + keys;
      if (seen > kLongestRun && (done == seen || done % kLongestRun == 0)) {
        end_run(count, done <= kLongestRun, done == seen);
      }
    }
    finish(segment, head, first, count);
  }

 private:
  using V = Vec<A>;

  void add_keys(int64_t query, const Sight<A>& sight) {
    const Rows<A> scores{scores_, kPanel<A>}, sums = sums_.at(query);
    const int64_t keys = sight.seen_by_some;
    multiply_tiles<A>({keys, sight.columns, args_.q.width}, {keys_.data, keys_.step, 1},
                      queries_.as_right(query), scores);
    if (args_.silu) {
      for (int64_t column = 0; column < sight.columns; column += kLanes<A>) {
        for (A* at = scores_ + column; at < scores[keys]; at += kPanel<A>) {
          store(at, load(at) * sigmoid(load(at)));
        }
      }
      sight.mask(scores, 0);
    } else {
      sight.mask(scores, lowest<A>());
      for (int64_t column = 0; column < sight.columns; column += kLanes<A>) {
        update_softmax(query + column, scores_ + column, keys, sums.data + column);
      }
    }
    sight.add_seen(sums, values_, 0, args_.v.width, scores);
  }

  // Moves the sums to `earlier_`, and after the last run moves all of them back.
  void end_run(int64_t count, bool is_first, bool is_last) {
    const int64_t width = args_.v.width;
    if (is_first) earlier_.assign(count * (width + 1), 0);
    for (int64_t query = 0; query < count; ++query) {
      const double peak = peaks_[query];
      const double shrink = is_first ? 1 : std::exp(earlier_peaks_[query] - peak);
      earlier_peaks_[query] = peaks_[query];
      const auto move = [&](A& sum, double& earlier) {
        earlier = earlier * shrink + sum;
        sum = is_last ? static_cast<A>(earlier) : 0;
      };
      const Rows<A> sums = sums_.at(query - query % kPanel<A>).from(0, query % kPanel<A>);
      double* earlier = &earlier_[query * (width + 1)];
      for (int64_t i = 0; i < width; ++i) move(*sums[i], earlier[i]);
      move(totals_[query], earlier[width]);
    }
  }

  // Turns a vector of queries' scores into weights, and rescales what came before to match.
  void update_softmax(int64_t query, A* scores, int64_t keys, A* sums) {
    const V old_peak = load(peaks_ + query);
    V peak = old_peak, other_peak = old_peak, total{};
    for (int64_t key = 0; 2 * key < keys; ++key) {
      const V score = load(scores + key * kPanel<A>);
      const V other = load(scores + (keys - 1 - key) * kPanel<A>);
      peak = score > peak ? score : peak;
      other_peak = other > other_peak ? other : other_peak;
    }
    peak = other_peak > peak ? other_peak : peak;
    for (int64_t key = 0; key < keys; ++key, scores += kPanel<A>) {
      const V weight = exponential(load(scores) - peak);
      store(scores, weight);
      total += weight;
    }
    const V shrink = exponential(old_peak - peak);
    store(peaks_ + query, peak);
    store(totals_ + query, load(totals_ + query) * shrink + total);
    rescale(sums, shrink);
  }

  void rescale(A* sums, V factor) const {
    for (int64_t left = args_.v.width; left > 0; --left, sums += kPanel<A>) {
      store(sums, load(sums) * factor);
    }
  }

  void finish(const AttentionSegment& segment, int64_t head, int64_t first, int64_t count) {
    for (int64_t query = 0; !args_.silu && query < count; query += kLanes<A>) {
      const V total = load(totals_ + query), inverse = total == 0 ? V{} : 1 / total;
      store(totals_ + query, inverse);
      rescale(sums_.at(query - query % kPanel<A>).data + query % kPanel<A>, inverse);
    }
    sums_.unpack(staged_, count);
    staged_.write(query_heads(args_.out, segment, head), first, count);
    staged_.zero(count, 2);
    for (int64_t query = 0; !args_.silu && query < count; ++query) {
      staged_[query][0] = peaks_[query];
      staged_[query][1] = totals_[query];
    }
    staged_.write(query_heads(args_.norms, segment, head), first, count);
  }

  const Attention& args_;
  Block<A> staged_, keys_, values_;
  Panels<A> queries_, sums_;
  alignas(kCacheLine) A scores_[kKeyBlock * kPanel<A>], peaks_[kQueryBlock], totals_[kQueryBlock];
  std::vector<double> earlier_;
  A earlier_peaks_[kQueryBlock];
};

template <class A>
void run_task(const Attention& args, const AttentionTask& task) {
  Attender<A> attender(args);
  for (int64_t s = task.first_segment; s <= task.last_segment; ++s) {
    for (int64_t head = task.first_head; head <= task.last_head; ++head) {
      attender.attend(args.segment(s), head, task.query_part * kQueryBlock);
    }
  }
}

}  // namespace

JO_CPU_KERNEL(jagged_attention_v1) {
  const Attention args(call);
  validate_and_clear(pool, args, {args.out, args.norms});
  TaskList list(args);
  for (int64_t s = 0; s < args.segments(); ++s) {
    const AttentionSegment segment = args.segment(s);
    const int64_t parts = ceil_div(segment.queries(), kQueryBlock);
    if (parts <= 1) list.add_whole(s, segment);
    // Under a causal mask the last queries take longest, so they start first.
    for (int64_t part = parts - 1; parts > 1 && part >= 0; --part) list.add_part(s, part, 0);
  }
  dispatch_float(args.q.dtype, [&]<class T>(T) {
    parallel_tasks(pool, std::ssize(list.tasks()),
                   [&](int64_t task) { run_task<Accum<T>>(args, list.tasks()[task]); });
  });
}

}  // namespace jagged::cpu
