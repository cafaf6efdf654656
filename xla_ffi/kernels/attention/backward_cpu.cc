// A long segment's queries and keys are cut into parts, and each pair of parts is a task. Tasks run
// in rounds in which no two share a part, so all threads add into the gradients, in a fixed order.
#include "kernels/attention/blocks_cpu.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

constexpr int64_t kPartRows = 512, kQueryBlock = 64, kKeyBlock = 96;

// Rows whose parts can be added up in float32 and stay within 1e-5.
constexpr int64_t kLongestSum = 256 * kPartRows;

bool is_long(const AttentionSegment& segment) {
  return segment.queries() > 0 && greater(segment.rows, segment.keys) > kPartRows;
}

struct Gradients {
  Stack q, k, v;
};

template <class A>
class Differentiator {
 public:
  // Long segments add to `totals`, and the others write the results.
  Differentiator(const AttentionBackward& args, const Gradients& totals)
      : args_(args), totals_(totals), scale_(static_cast<A>(args.scale)) {}

  void differentiate(const AttentionSegment& segment, int64_t head, const AttentionTask& task) {
    if (segment.queries() == 0) return;
    segment_ = segment;
    head_ = head;
    first_key_ = task.key_part * kPartRows;
    const int64_t keys = lesser(kPartRows, segment.keys - first_key_);
    const int64_t part = kPartRows * segment.group, begin = task.query_part * part;
    const int64_t end = lesser(begin + part, segment.queries());
    d_keys_.zero(keys, args_.k.width);
    d_values_.zero(keys, args_.v.width);
    keys_.read_as(args_.q.dtype, key_heads(args_.k, segment, head), first_key_, keys);
    values_.read_as(args_.q.dtype, key_heads(args_.v, segment, head), first_key_, keys);
    for (int64_t first = greater(begin, segment.first_query_to_see(first_key_)); first < end;
         first += kQueryBlock) {
      const int64_t count = lesser(kQueryBlock, end - first);
      const int64_t seen = lesser(keys, segment.keys_seen_by(first + count - 1) - first_key_);
      read_queries(first, count);
      for (int64_t key = 0; key < seen; key += kKeyBlock) {
        add_block(first, count, key, lesser(kKeyBlock, seen - key));
      }
      d_query_panels_.unpack(staged_, count);
      deliver(staged_, query_heads, args_.d_q, totals_.q, first, count, scale_);
    }
    deliver(d_keys_, key_heads, args_.d_k, totals_.k, first_key_, keys, 1);
    deliver(d_values_, key_heads, args_.d_v, totals_.v, first_key_, keys, 1);
  }

 private:
  using V = Vec<A>;

  void read_queries(int64_t first, int64_t count) {
    queries_.read(query_heads(args_.q, segment_, head_), first, count, scale_);
    d_outs_.read(query_heads(args_.d_out, segment_, head_), first, count);
    query_panels_.pack(queries_, count);
    d_out_panels_.pack(d_outs_, count);
    d_query_panels_.zero(count, args_.q.width);
    if (args_.silu) return;
    staged_.read(query_heads(args_.norms, segment_, head_), first, count);
    for (int64_t query = 0; query < whole_vectors<A>(count); ++query) {
      peaks_[query] = query < count ? staged_[query][0] : 0;
      inverse_totals_[query] = query < count ? staged_[query][1] : 0;
      means_[query] = 0;
    }
    staged_.read(query_heads(args_.out, segment_, head_), first, count);
    for (int64_t query = 0; query < count; ++query) {
      V products{};
      for (int64_t at = 0; at < staged_.step; at += kLanes<A>) {
        products += load(staged_[query] + at) * load(d_outs_[query] + at);
      }
      means_[query] = sum_of_lanes(products);
    }
  }

  template <int kDistance = kLanes<A> / 2>
  static A sum_of_lanes(V value) {
    if constexpr (kDistance == 0) {
      return value[0];
    } else {
      return sum_of_lanes<kDistance / 2>(value + swap_lanes<kDistance>(value));
    }
  }

  void add_block(int64_t first, int64_t count, int64_t key, int64_t keys) {
    const Rows<A> weights{weights_, kScoreStep}, d_scores{d_scores_, kScoreStep};
    for (int64_t query = 0; query < count; query += kPanel<A>) {
      const Sight<A> sight(segment_, first + query, lesser(kPanel<A>, count - query),
                           first_key_ + key, keys);
      if (sight.seen_by_some > 0) add_panel(query, key, sight);
      // Strips of keys below reach this far past what the panel sees.
      for (int64_t i = sight.seen_by_some; i < lesser(keys, sight.seen_by_some + kTileRows); ++i) {
        std::fill_n(weights[i] + query, kPanel<A>, A{});
        std::fill_n(d_scores[i] + query, kPanel<A>, A{});
      }
    }
    add_to_keys(d_values_, weights, d_outs_, first, count, key, keys);
    add_to_keys(d_keys_, d_scores, queries_, first, count, key, keys);
  }

  // Leaves a panel's weights and score gradients, and adds to the gradient of its queries.
  void add_panel(int64_t query, int64_t key, const Sight<A>& sight) {
    const Rows<A> weights{weights_ + query, kScoreStep}, d_scores{d_scores_ + query, kScoreStep};
    const int64_t keys = sight.seen_by_some, width = args_.q.width;
    multiply_tiles<A>({keys, sight.columns, width}, {keys_[key], keys_.step, 1},
                      query_panels_.as_right(query), weights);
    multiply_tiles<A>({keys, sight.columns, args_.v.width}, {values_[key], values_.step, 1},
                      d_out_panels_.as_right(query), d_scores);
    for (int64_t column = 0; column < sight.columns; column += kLanes<A>) {
      const auto apply = [&](const auto& weigh) {
        for (int64_t i = 0; i < keys; ++i) {
          const Weighed<V> result = weigh(load(weights[i] + column), load(d_scores[i] + column));
          store(weights[i] + column, result.weight);
          store(d_scores[i] + column, result.d_score);
        }
      };
      if (args_.silu) {
        apply([](V score, V d_weight) { return weigh_by_silu(score, d_weight); });
      } else {
        apply([peak = load(peaks_ + query + column),
               inverse = load(inverse_totals_ + query + column),
               mean = load(means_ + query + column)](V score, V d_weight) {
          return weigh_by_softmax(score, d_weight, peak, inverse, mean);
        });
      }
    }
    sight.mask(weights, 0);
    sight.mask(d_scores, 0);
    sight.add_seen(d_query_panels_.at(query), keys_, key, width, d_scores);
  }

  // sums += factors * rows, where each strip of keys skips the queries that see none of it.
  void add_to_keys(const Block<A>& sums, Rows<A> factors, const Block<A>& rows, int64_t first,
                   int64_t count, int64_t key, int64_t keys) const {
    const auto blind_to = [&](int64_t i) {
      return greater<int64_t>(0, segment_.first_query_to_see(first_key_ + key + i) - first);
    };
    // A factor of 0 does not hide NaN or infinity, but a strip of one key needs no mask.
    const int64_t strip = rows.is_finite(blind_to(0), blind_to(keys - 1)) ? kTileRows : 1;
    for (int64_t i = 0; i < keys; i += strip) {
      const int64_t blind = blind_to(i);
      multiply_tiles<A>({lesser(strip, keys - i), rows.step, count - blind},
                        {factors[i] + blind, factors.step, 1}, {rows[blind], rows.step},
                        sums.from(key + i, 0), sums.from(key + i, 0));
    }
  }

  void deliver(const Block<A>& block, decltype(key_heads) heads_of, const Stack& result,
               const Stack& total, int64_t first, int64_t count, A scale) const {
    if (is_long(segment_)) {
      block.add(heads_of(total, segment_, head_), first, count, scale);
    } else {
      block.write(heads_of(result, segment_, head_), first, count, scale);
    }
  }

  // The extra line spreads a panel's rows over all cache sets.
  static constexpr int64_t kScoreStep = kQueryBlock + kCacheLine / sizeof(A);

  const AttentionBackward& args_;
  const Gradients& totals_;
  const A scale_;
  AttentionSegment segment_;
  int64_t head_, first_key_;
  Block<A> staged_, queries_, d_outs_, keys_, values_, d_keys_, d_values_;
  Panels<A> query_panels_, d_out_panels_, d_query_panels_;
  Scratch<A> scores_{2 * kKeyBlock * kScoreStep};
  A *const weights_ = scores_.data(), *const d_scores_ = weights_ + kKeyBlock * kScoreStep;
  alignas(kCacheLine) A peaks_[kQueryBlock], inverse_totals_[kQueryBlock], means_[kQueryBlock];
};

template <class A>
void run_round(Pool& pool, const AttentionBackward& args, const Gradients& totals,
               const TaskList& list) {
  parallel_tasks(pool, std::ssize(list.tasks()), [&](int64_t number) {
    const AttentionTask& task = list.tasks()[number];
    Differentiator<A> differentiator(args, totals);
    for (int64_t s = task.first_segment; s <= task.last_segment; ++s) {
      const AttentionSegment segment = args.segment(s);
      for (int64_t head = task.first_head; head <= task.last_head; ++head) {
        differentiator.differentiate(segment, head, task);
      }
    }
  });
}

// Adds a long segment's tasks of one round, and tells whether another round follows.
bool add_round(TaskList& list, int64_t number, const AttentionSegment& segment, int64_t round) {
  const int64_t query_parts = ceil_div(segment.rows, kPartRows);
  const int64_t key_parts = ceil_div(segment.keys, kPartRows);
  const int64_t rounds = greater(query_parts, key_parts);
  for (int64_t part = 0; part < lesser(query_parts, key_parts); ++part) {
    const int64_t other = (part + round) % rounds;
    const int64_t query_part = query_parts < rounds ? part : other;
    const int64_t key_part = query_parts < rounds ? other : part;
    const int64_t last_query = (query_part + 1) * kPartRows * segment.group - 1;
    if (segment.keys_seen_by(last_query) > key_part * kPartRows) {
      list.add_part(number, query_part, key_part);
    }
  }
  return round + 1 < rounds;
}

// Calls `body(result, total, begin, end)` on short runs of each long segment's rows, in all three.
template <class Body>
void for_long_rows(Pool& pool, const AttentionBackward& args, const Gradients& totals,
                   const std::vector<int64_t>& long_segments, const Body& body) {
  struct Run {
    const Stack *result, *total;
    int64_t begin, end;
  };
  std::vector<Run> runs;
  const auto cut = [&](const Stack& result, const Stack& total, int64_t first, int64_t count) {
    for (int64_t at = 0; at < count; at += kPartRows) {
      runs.push_back({&result, &total, first + at, first + lesser(count, at + kPartRows)});
    }
  };
  for (const int64_t s : long_segments) {
    const AttentionSegment segment = args.segment(s);
    cut(args.d_q, totals.q, segment.first_row, segment.rows);
    cut(args.d_k, totals.k, segment.first_key, segment.keys);
    cut(args.d_v, totals.v, segment.first_key, segment.keys);
  }
  parallel_tasks(pool, std::ssize(runs), [&](int64_t i) {
    body(*runs[i].result, *runs[i].total, runs[i].begin, runs[i].end);
  });
}

void round_rows(const Stack& result, const Stack& total, int64_t begin, int64_t end) {
  const int64_t count = (end - begin) * result.rows * result.width;
  if (result.dtype == total.dtype) return;
  char* to = result.address(begin);
  total.dtype == DType::kFloat64 ? write_row(to, result.dtype, total.at<double>(begin), count)
                                 : write_row(to, result.dtype, total.at<float>(begin), count);
}

}  // namespace

JO_CPU_KERNEL(jagged_attention_backward_v1) {
  const AttentionBackward args(call);
  validate_and_clear(pool, args, {args.d_q});
  clear_slack(pool, args.d_k, args.kv_offsets);
  clear_slack(pool, args.d_v, args.kv_offsets);

  TaskList short_segments(args);
  std::vector<int64_t> long_segments;
  int64_t most_rows = 0, most_keys = 0;
  for (int64_t s = 0; s < args.segments(); ++s) {
    const AttentionSegment segment = args.segment(s);
    if (segment.queries() == 0) {
      for (const Stack& unused : {args.d_k, args.d_v}) {
        clear_rows(unused, segment.first_key, segment.first_key + segment.keys);
      }
    }
    is_long(segment) ? long_segments.push_back(s) : short_segments.add_whole(s, segment);
    if (!is_long(segment)) continue;
    most_rows = greater(most_rows, segment.rows);
    most_keys = greater(most_keys, segment.keys);
  }

  Gradients totals{args.d_q, args.d_k, args.d_v};
  std::vector<Scratch<char>> wide_totals;
  for (Stack* total : {&totals.q, &totals.k, &totals.v}) {
    const int64_t terms = total == &totals.q ? most_keys : most_rows;
    const DType wide = terms > kLongestSum ? DType::kFloat64 : args.norms.dtype;
    if (total->dtype == wide || long_segments.empty()) continue;
    total->data = wide_totals.emplace_back(total->span() * bytes_of(wide) + kVectorBytes).data();
    total->dtype = wide;
  }
  for_long_rows(
      pool, args, totals, long_segments,
      [](auto&, const Stack& total, int64_t begin, int64_t end) { clear_rows(total, begin, end); });

  const auto run = dispatch_float(args.q.dtype, []<class T>(T) { return &run_round<Accum<T>>; });
  run(pool, args, totals, short_segments);
  std::vector<int64_t> unfinished = long_segments;
  for (int64_t round = 0; !unfinished.empty(); ++round) {
    TaskList list(args);
    std::erase_if(unfinished,
                  [&](int64_t s) { return !add_round(list, s, args.segment(s), round); });
    run(pool, args, totals, list);
  }
  if (!wide_totals.empty()) for_long_rows(pool, args, totals, long_segments, round_rows);
}

}  // namespace jagged::cpu
