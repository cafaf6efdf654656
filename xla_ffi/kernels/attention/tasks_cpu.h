// How attention's work is cut into tasks, and what comes before them.
#pragma once

#include <vector>

#include "kernels/attention/signatures.h"
#include "runtime/pool.h"

namespace jagged::cpu {

// Every head of a run of short segments, or some heads of a part of a long one.
struct AttentionTask {
  Interval segments, heads;
  int64_t query_part = 0, key_part = 0;
};

class TaskList {
 public:
  explicit TaskList(const AttentionInputs& args) : heads_(args.k.rows) {}

  // A segment, of which queries meet `keys`. Its heads stay together if it is small, or `together`.
  void add_whole(int64_t number, int64_t queries, int64_t keys, bool together = false);
  void add_part(int64_t number, int64_t query_part, int64_t key_part, bool together = false);

  const std::vector<AttentionTask>& tasks() const { return tasks_; }

 private:
  // Pairs of a query and a key that are worth a task.
  static constexpr int64_t kPairs = 1 << 15;

  std::vector<AttentionTask> tasks_;
  int64_t heads_, pairs_ = kPairs;
};

// Checks the data, and gives 0 to the rows of `arrays`, shaped like q, that see no key.
void validate_and_clear(Pool& pool, const AttentionInputs& args,
                        std::initializer_list<Stack> arrays);

void clear_rows(const Stack& array, int64_t begin, int64_t end);
void clear_slack(Pool& pool, const Stack& array, const Index& offsets);

}  // namespace jagged::cpu
