// A kernel's call with all its data, as `corpus.py` writes it.
#pragma once

#include <cstring>
#include <fstream>
#include <functional>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

#include "runtime/call.h"

namespace jagged::fuzz {

struct Operand {
  DType dtype;
  std::vector<int64_t> shape;
  std::string data;  // A result has none.
  int64_t gap = 0;   // Elements between one row of a matrix and the next.
  bool is_updated = false;

  int64_t size() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  }
  int64_t bytes() const { return size() * bytes_of(dtype); }
  bool may_be_index() const { return dtype == DType::kInt32 || dtype == DType::kInt64; }

  std::vector<int64_t> numbers() const {
    const Index index{const_cast<char*>(data.data()), 0, dtype == DType::kInt64};
    std::vector<int64_t> all(data.size() / bytes_of(dtype));
    for (size_t i = 0; i < all.size(); ++i) all[i] = index[i];
    return all;
  }

  void set_numbers(const std::vector<int64_t>& all) {
    data.resize(all.size() * bytes_of(dtype));
    const Index index{data.data(), 0, dtype == DType::kInt64};
    for (size_t i = 0; i < all.size(); ++i) index.set(i, all[i]);
  }
};

struct Setting {
  std::string name, text;
  Param::Kind kind;
  int64_t integer = 0;
  double real = 0;
};

struct Sample {
  std::string kernel;
  std::vector<Operand> inputs, outputs;
  std::vector<Setting> settings;
  int batch_rank = 0;

  int64_t bytes() const {
    int64_t total = 0;
    for (const Operand& input : inputs) total += input.bytes();
    for (const Operand& output : outputs) total += output.bytes();
    return total;
  }

  std::string describe() const {
    std::ostringstream text;
    text << kernel << " with " << batch_rank << " batch axes";
    for (const auto* operands : {&inputs, &outputs}) {
      for (const Operand& operand : *operands) {
        text << (operands == &inputs ? "\n  input " : "\n  result ")
             << kDTypes[static_cast<int>(operand.dtype)].name << " [";
        for (const int64_t extent : operand.shape) text << ' ' << extent;
        text << " ]" << (operand.gap ? " with gaps" : "");
        if (!operand.may_be_index() || operand.size() > 64) continue;
        for (const int64_t number : operand.numbers()) text << ' ' << number;
      }
    }
    for (const Setting& setting : settings) {
      text << "\n  " << setting.name << " = " << setting.text;
      if (setting.kind == Param::kInteger) text << setting.integer;
      if (setting.kind == Param::kReal) text << setting.real;
    }
    return text.str();
  }
};

inline std::vector<Sample> read_samples(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit);
  const auto number = [&]<class T = int64_t>(T value = {}) {
    file.read(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  };
  const auto text = [&] {
    std::string bytes(number(), '\0');
    file.read(bytes.data(), bytes.size());
    return bytes;
  };
  std::vector<Sample> samples(number());
  for (Sample& sample : samples) {
    sample.kernel = text();
    for (auto* operands : {&sample.inputs, &sample.outputs}) {
      operands->resize(number());
      for (Operand& operand : *operands) {
        operand.dtype = static_cast<DType>(number());
        operand.shape.resize(number());
        for (int64_t& extent : operand.shape) extent = number();
        operand.data = text();
        operand.is_updated = number();
      }
    }
    sample.settings.resize(number());
    for (Setting& setting : sample.settings) {
      setting.name = text();
      setting.kind = static_cast<Param::Kind>(number());
      if (setting.kind == Param::kInteger) setting.integer = number();
      if (setting.kind == Param::kReal) setting.real = number(0.0);
      if (setting.kind == Param::kText) setting.text = text();
    }
  }
  return samples;
}

}  // namespace jagged::fuzz
