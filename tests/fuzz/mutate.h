// Changes to a call. Many keep it valid, so that kernels get past their checks with new data.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "sample.h"

namespace jagged::fuzz {

class Mutator {
 public:
  explicit Mutator(uint64_t seed) : random_(seed) {}

  // `other` is another call of the same kernel.
  void mutate(Sample& sample, const Sample& other) {
    if (one_in(8)) return;
    while (one_in(3)) resize(sample);
    while (one_in(4) && !sample.settings.empty()) change_setting(sample, other);
    if (one_in(8)) change_array(sample);
    if (one_in(6)) add_batch_axis(sample);
    for (Operand& input : sample.inputs) {
      if (std::ssize(input.shape) >= sample.batch_rank + 2 && one_in(12)) input.gap = 1 + below(4);
    }
    for (Operand& input : sample.inputs) {
      if (!input.may_be_index() || input.size() == 0) continue;
      std::vector<int64_t> numbers = input.numbers();
      if (one_in(3)) redraw(numbers);
      while (one_in(4)) spoil(numbers, sample);
      if (one_in(16)) input.dtype = one_in(2) ? DType::kInt32 : DType::kInt64;
      input.set_numbers(numbers);
    }
  }

 private:
  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  bool one_in(int64_t count) { return below(count) == 0; }

  template <class T>
  T any_of(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }

  int64_t any_extent(const Sample& sample) {
    const auto& operands = one_in(4) && !sample.outputs.empty() ? sample.outputs : sample.inputs;
    const std::vector<int64_t>& shape = operands[below(operands.size())].shape;
    return shape.empty() ? 1 : any_of(shape);
  }

  // Gives another value to one extent wherever it occurs: in shapes, in parameters, as the number
  // of offsets, and as a bound on indices.
  void resize(Sample& sample) {
    const int64_t before = any_extent(sample);
    const int64_t after = any_of<int64_t>({below(4), below(18), below(140), before + 1});
    if (before == 0 || sample.bytes() / before * after > (4 << 20)) return;
    for (Setting& setting : sample.settings) {
      if (before > 1 && setting.integer == before) setting.integer = after;
    }
    for (auto* operands : {&sample.inputs, &sample.outputs}) {
      for (Operand& operand : *operands) {
        const bool may_be_offsets = operand.may_be_index() && operand.shape.size() == 1;
        for (int64_t& extent : operand.shape) {
          if (extent == before || (may_be_offsets && extent == before + 1))
            extent += after - before;
        }
        if (operands == &sample.inputs) refill(operand, before, after);
      }
    }
  }

  // One parameter, whatever the arrays say. Sizes are small or absurd: those between would only
  // fill the machine's memory.
  void change_setting(Sample& sample, const Sample& other) {
    const size_t at = below(sample.settings.size());
    Setting& setting = sample.settings[at];
    if (one_in(3) && at < other.settings.size()) {
      setting = other.settings[at];
    } else if (setting.kind == Param::kText) {
      setting.text = any_of<std::string>({"", ",", "ids", "offsets", "padded", "strict", "sum,"});
    } else if (setting.kind == Param::kReal || one_in(8)) {
      setting.kind = Param::kReal;
      setting.real = any_of<double>({0, -1, 0.5, 1e300, INFINITY, -INFINITY, NAN});
    } else {
      const int64_t near = any_of<int64_t>({0, 0, 1, setting.integer, any_extent(sample), 5000,
                                            INT32_MIN, int64_t{1} << (50 + below(13)), INT64_MAX});
      setting.integer = static_cast<int64_t>(static_cast<uint64_t>(near) + below(3) - 1);
    }
  }

  // One array's dtype, or one of its extents, whatever the others have.
  void change_array(Sample& sample) {
    const bool is_input = !one_in(3) || sample.outputs.empty();
    auto& operands = is_input ? sample.inputs : sample.outputs;
    Operand& operand = operands[below(operands.size())];
    if (one_in(3) || operand.shape.empty()) {
      operand.dtype = static_cast<DType>(below(std::size(kDTypes)));
    } else if (operand.bytes() < (1 << 20)) {
      int64_t& extent = operand.shape[below(operand.shape.size())];
      extent = any_of<int64_t>({0, 1, extent / 2, extent + 1});
    }
    if (!is_input) return;
    operand.data.resize(operand.bytes());
    if (operand.dtype == DType::kBool) std::ranges::fill(operand.data, 1);
  }

  // Some inputs are shared, and some float results summed.
  void add_batch_axis(Sample& sample) {
    const int64_t size = any_of<int64_t>({0, 2, 3, 9});
    if (sample.bytes() * size > (4 << 20)) return;
    ++sample.batch_rank;
    for (Operand& input : sample.inputs) {
      input.shape.insert(input.shape.begin(), one_in(3) && !input.is_updated ? 1 : size);
      const std::string one = std::exchange(input.data, {});
      for (int64_t i = 0; i < input.shape[0]; ++i) input.data += one;
    }
    for (Operand& output : sample.outputs) {
      output.shape.insert(output.shape.begin(), !output.may_be_index() && one_in(3) ? 1 : size);
    }
  }

  static void refill(Operand& input, int64_t before, int64_t after) {
    const bool was_sorted = input.may_be_index() && std::ranges::is_sorted(input.numbers());
    if (input.data.empty()) input.data.resize(bytes_of(input.dtype));
    while (std::ssize(input.data) < input.bytes()) input.data += input.data;
    input.data.resize(input.bytes());
    if (!input.may_be_index() || input.size() == 0) return;
    std::vector<int64_t> numbers = input.numbers();
    if (const int64_t most = std::ranges::max(numbers); most <= before && most > before - 8) {
      for (int64_t& number : numbers) number = number > 0 ? number * after / before : number;
    }
    if (was_sorted) std::ranges::sort(numbers);
    input.set_numbers(numbers);
  }

  // Other numbers in the same range. Sorted ones mostly stay so, and a permutation may stay one.
  void redraw(std::vector<int64_t>& numbers) {
    const bool was_sorted = std::ranges::is_sorted(numbers);
    const std::vector<int64_t> old = numbers;
    const auto [least, most] = std::ranges::minmax(old);
    const uint64_t span = static_cast<uint64_t>(most) - least;
    const int64_t way = below(4), favourite = any_of(old);
    for (int64_t& number : numbers) {
      if (way == 0) number = any_of(old);
      if (way == 1 && !one_in(8)) number = favourite;
      if (way == 2 && span < INT32_MAX) number = least + below(span + 1);
    }
    std::ranges::shuffle(numbers, random_);
    if (was_sorted == one_in(8)) return;
    std::ranges::sort(numbers);
    if (one_in(2)) numbers.front() = least, numbers.back() = most;
  }

  // One number, or a run of them, at or past some limit.
  void spoil(std::vector<int64_t>& numbers, const Sample& sample) {
    const int64_t size = std::ssize(numbers), at = any_of<int64_t>({0, size - 1, below(size)});
    const int64_t near = any_of<int64_t>(
        {0, 0, numbers[at], numbers[below(size)], any_extent(sample), INT32_MAX, INT32_MIN,
         INT64_MAX, int64_t{1} << below(63), static_cast<int64_t>(random_())});
    const auto value = static_cast<int64_t>(static_cast<uint64_t>(near) + below(3) - 1);
    std::fill_n(numbers.begin() + at, one_in(4) ? 1 + below(size - at) : 1, value);
  }

  std::mt19937_64 random_;
};

}  // namespace jagged::fuzz
