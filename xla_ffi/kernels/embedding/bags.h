// The checked operands of the table-batched embedding kernels, for every back end.
//
// The ids of F features and B examples come in one CSR list, feature by feature: bag `b` of feature
// `f` is indices[offsets[f * B + b]:offsets[f * B + b + 1]]. Each feature reads one table, and
// several may share a table. In the code, B is `size`.
#pragma once

#include <algorithm>
#include <charconv>
#include <string>

#include "declared/embedding_dots_v1.h"
#include "declared/embedding_lookup_v1.h"
#include "kernels/embedding/table.h"

namespace jagged {

inline std::vector<std::string_view> entries_of(std::string_view list) {
  std::vector<std::string_view> entries;
  entries.reserve(std::ranges::count(list, ',') + 1);
  for (size_t begin = 0, end = 0; !list.empty() && end < list.size(); begin = end + 1) {
    for (end = begin; end < list.size() && list[end] != ',';) ++end;
    entries.push_back(list.substr(begin, end - begin));
  }
  return entries;
}

inline int64_t number_in(std::string_view text) {
  int64_t number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

inline std::vector<EmbeddingTable> tables_of(std::span<const Array> arrays,
                                             std::string_view bits = {}) {
  const auto counts = entries_of(bits);
  expect(counts.empty() || counts.size() == arrays.size(), "bits for each table");
  std::vector<EmbeddingTable> tables;
  tables.reserve(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    tables.emplace_back(arrays[i].matrix(), counts.empty() ? 0 : number_in(counts[i]));
  }
  return tables;
}

struct Feature {
  EmbeddingTable table;
  int64_t column;  // The first column of this feature in a pooled row.
  int table_number;
  bool is_mean;
};

struct Bags {
  Index indices, offsets;
  Pointer<const void> weights;  // One for each id, with the dtype `sums`, or null.
  DType sums;                   // The accumulation dtype: float32 or float64.
  std::vector<EmbeddingTable> tables;
  std::vector<Feature> features;
  int64_t size;
  bool pools, ignores;
  std::string_view op;
  std::vector<std::string_view> names;

  // `rows` is the lookup's result, or an array of the same shape such as its cotangent.
  Bags(const auto& call, std::vector<EmbeddingTable> all, const Matrix& rows)
      : indices(call.indices.index()),
        offsets(call.offsets.index()),
        weights(call.weights ? call.weights->pointer() : nullptr),
        sums(rows.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32),
        tables(std::move(all)),
        pools(!call.reduce.starts_with("none")),
        ignores(call.ignores),
        op(call.op),
        names(entries_of(call.names)) {
    const auto numbers = entries_of(call.features), reductions = entries_of(call.reduce);
    const int64_t count = std::ssize(numbers);
    expect(count > 0 && numbers.size() == reductions.size() &&
               (names.empty() || names.size() == numbers.size()),
           "a table and a reduction for each of some features");
    expect(offsets.size > 0 && (offsets.size - 1) % count == 0, "as many bags for each feature");
    size = (offsets.size - 1) / count;
    int64_t width = 0;
    features.reserve(count);
    for (int64_t f = 0; f < count; ++f) {
      const int64_t number = number_in(numbers[f]);
      expect(is_within(number, std::ssize(tables)), "features that name a table");
      const EmbeddingTable& table = tables[number];
      expect(pools ? reductions[f] == "sum" || reductions[f] == "mean"
                   : reductions[f] == "none" && table.width <= rows.width,
             "sums and means, or rows that fit");
      expect(table.format != Format::kFloat64 || sums == DType::kFloat64, "sums as wide as tables");
      features.push_back({table, width, static_cast<int>(number), reductions[f] == "mean"});
      expect(!pools || table.width <= rows.width - width, "room for every feature");
      width += pools ? table.width : 0;
    }
    expect(rows.dtype >= DType::kFloat16 && rows.dtype <= DType::kFloat64 &&
               (pools ? rows.rows == size && rows.width == width : rows.rows == indices.size),
           "a row of floats for each example, or for each id");
    expect(!call.weights || (call.weights->dtype == sums && call.weights->size() == indices.size),
           "a weight for each id, in the dtype of the sums");
  }

  int64_t widest() const {
    int64_t width = 0;
    for (const Feature& feature : features) width = max(width, feature.table.width);
    return width;
  }

  // Whether some rows need zero padding: without pooling, a table may be narrower than the result.
  bool pads_rows(const Matrix& out) const {
    return !pools && std::ranges::any_of(features, [&](const Feature& feature) {
      return feature.table.width < out.width;
    });
  }

  // The subject of an error message, as in "lookup: in feature 2, indices".
  std::string subject(int64_t feature, std::string_view argument) const {
    const std::string name = names.empty() ? std::to_string(feature) : std::string(names[feature]);
    return std::string(op) + ": in feature " + name + ", " + std::string(argument);
  }
};

// The feature of the bag that ends at offsets[position].
JO_HOST_DEVICE int64_t feature_of_offset(int64_t position, int64_t size) {
  return position == 0 ? 0 : (position - 1) / size;
}

template <class Body>
void dispatch_sums(const Bags& bags, const Body& body) {
  bags.sums == DType::kFloat64 ? body(double{}) : body(float{});
}

struct EmbeddingLookup {
  Matrix out;
  Bags bags;

  explicit EmbeddingLookup(const declared::embedding_lookup_v1& call)
      : out(call.out.matrix()), bags(call, tables_of(call.tables, call.bits), out) {}
};

// The gradient of a lookup with respect to its per-id weights: out[i] is the dot product of id i's
// table row with the part of `rows` that the id contributed to.
struct EmbeddingDots {
  Matrix rows;
  Bags bags;
  Pointer<void> out;

  explicit EmbeddingDots(const declared::embedding_dots_v1& call)
      : rows(call.rows.matrix()),
        bags(call, tables_of(call.tables, call.bits), rows),
        out(call.out.pointer()) {
    expect(rows.dtype == bags.sums && call.out.dtype == bags.sums &&
               call.out.size() == bags.indices.size,
           "a float32 or float64 result for each id");
  }
};

}  // namespace jagged
