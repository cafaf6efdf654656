// Changes to a call. Many keep it valid, so that kernels get past their checks with new data.
#pragma once

#include <algorithm>
#include <random>

#include "sample.h"

namespace jagged::fuzz {

class Mutator {
 public:
  explicit Mutator(uint64_t seed) : random_(seed) {}

  void mutate(Sample& sample) {
    if (one_in(8)) return;
    while (one_in(3)) resize(sample);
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
    const auto& operands = one_in(4) ? sample.outputs : sample.inputs;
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
