// What attention's two directions share on CPU. Scores are held with keys down and queries across,
// so a softmax never reduces across lanes, and k and v are only read an element at a time.
#pragma once

#include <vector>

#include "kernels/attention/signatures.h"
#include "kernels/matmul/packing_cpu.h"
#include "runtime/pool.h"

namespace jagged::cpu {

// Some heads of consecutive rows of an array, numbered as a segment's queries are.
struct Heads {
  const Stack& array;
  int64_t first_row, first_head, group;
};

inline Heads query_heads(const Stack& array, const AttentionSegment& segment, int64_t kv_head) {
  return {array, segment.first_row, kv_head * segment.group, segment.group};
}

inline Heads key_heads(const Stack& array, const AttentionSegment& segment, int64_t kv_head) {
  return {array, segment.first_key, kv_head, 1};
}

// A block of heads in A, float or double, with rows padded to whole vectors.
template <class A>
class Block : public Rows<A> {
 public:
  void resize(int64_t count, int64_t width);
  void zero(int64_t count, int64_t width);
  void read(const Heads& from, int64_t first, int64_t count, A scale = 1);
  // As if `from` had been cast to `dtype`.
  void read_as(DType dtype, const Heads& from, int64_t first, int64_t count);
  void write(const Heads& to, int64_t first, int64_t count, A scale = 1) const;
  // `to` holds A or double.
  void add(const Heads& to, int64_t first, int64_t count, A scale = 1) const;
  bool is_finite(int64_t begin, int64_t end) const;

 private:
  Buffer<A> buffer_;
};

// The transpose of a block of queries, one panel after another.
template <class A>
class Panels {
 public:
  void zero(int64_t count, int64_t width);
  void pack(const Block<A>& from, int64_t count);
  void unpack(Block<A>& to, int64_t count) const;

  // `query` is the first of a panel.
  Rows<A> at(int64_t query) const { return {data_ + query * height_, kPanel<A>}; }
  Right<A> as_right(int64_t query) const { return {at(query).data, kPanel<A>}; }

 private:
  int64_t resize(int64_t count, int64_t width);

  Buffer<A> buffer_;
  A* data_ = nullptr;
  int64_t height_ = 0;
};

// Which of a block of keys the queries of a panel see.
template <class A>
struct Sight {
  int64_t columns;       // The panel's queries, rounded up to whole vectors.
  int64_t seen_by_all;   // Keys from here on need the mask,
  int64_t seen_by_some;  // and those from here on can be skipped.
  alignas(kCacheLine) A seen[kPanel<A>];

  Sight(const AttentionSegment& segment, int64_t query, int64_t queries, int64_t key, int64_t keys);

  // Gives `value` to the entries of keys that their query does not see.
  void mask(Rows<A> scores, A value) const;

  // sums += the transpose of `heads`, from `first` on, times masked `factors`, over what is seen.
  void add_seen(Rows<A> sums, const Block<A>& heads, int64_t first, int64_t width,
                Rows<const A> factors) const;
};

// A task: every head of a run of short segments, or a part of one head of a long one.
struct AttentionTask {
  int64_t first_segment, last_segment, first_head, last_head;
  int64_t query_part = 0, key_part = 0;
};

class TaskList {
 public:
  explicit TaskList(const AttentionInputs& args) : heads_(args.k.rows) {}

  void add_whole(int64_t number, const AttentionSegment& segment);
  void add_part(int64_t number, int64_t query_part, int64_t key_part);

  const std::vector<AttentionTask>& tasks() const { return tasks_; }

 private:
  // Pairs of a query and a key that are worth a task.
  static constexpr int64_t kPairs = 1 << 15;

  std::vector<AttentionTask> tasks_;
  int64_t heads_, pairs_ = kPairs;
};

// Checks both offsets, and gives 0 to the rows of `arrays`, shaped like q, that see no key.
void validate_and_clear(Pool& pool, const AttentionInputs& args,
                        std::initializer_list<Stack> arrays);

void clear_rows(const Stack& array, int64_t begin, int64_t end);
void clear_slack(Pool& pool, const Stack& array, const Index& offsets);

}  // namespace jagged::cpu
