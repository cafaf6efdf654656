// An optimiser's step on one row, and the operands of `embedding_update`, for every back end.
#pragma once

#include <algorithm>

#include "declared/embedding_update_v1.h"
#include "kernels/embedding/bags.h"
#include "kernels/shared/hash.h"
#include "runtime/math.h"

namespace jagged {

enum class Optimizer { kSgd, kAdagrad, kRowwiseAdagrad, kAdam };

// `x` rounded to one of its two neighbours in the half type T, to each as often as it is near.
template <class T, class V, class U>
JO_SHARED V randomly_rounded(V x, U noise) {
  const U bits = bit_cast<U>(x);
  if constexpr (std::is_same_v<T, BFloat16>) {
    return x != x ? x : bit_cast<V>((bits + (noise >> 16)) & 0xffff0000u);
  } else {
    // Subnormals are spaced as the least normal numbers are, and so are rounded among those.
    const V size = bit_cast<V>(bits & 0x7fffffffu);
    const V shift = size < 0x1p-14f ? constant<V>(0x1p-14f) : V{};
    const V rounded = bit_cast<V>((bit_cast<U>(size + shift) + (noise >> 19)) & ~0x1fffu) - shift;
    return x != x ? x : bit_cast<V>(bit_cast<U>(rounded) | (bits & 0x80000000u));
  }
}

struct Settings {
  Optimizer optimizer;
  double lr, eps, beta1, beta2, weight_decay;
  Pointer<const void> rate;  // Null, or what takes the place of `lr`, in the dtype of the sums.
  bool is_rate_wide;
  Pointer<uint32_t> step;
};

// What one call's rows share.
template <class A>
struct Rule {
  Optimizer optimizer;
  A rate, kept, eps, beta1, gain1, beta2, gain2, mean_scale, square_scale;
  uint32_t seed;

  JO_STEP explicit Rule(const Settings& own) : optimizer(own.optimizer), seed(mixed(*own.step)) {
    double lr = own.is_rate_wide ? own.lr : static_cast<float>(own.lr);
    if (own.rate) {
      lr = own.is_rate_wide ? *follow<const double>(own.rate) : *follow<const float>(own.rate);
    }
    const uint64_t calls = uint64_t{*own.step} + 1;
    rate = static_cast<A>(lr), eps = static_cast<A>(own.eps);
    kept = static_cast<A>(1 - lr * own.weight_decay);
    beta1 = static_cast<A>(own.beta1), gain1 = static_cast<A>(1 - own.beta1);
    beta2 = static_cast<A>(own.beta2), gain2 = static_cast<A>(1 - own.beta2);
    mean_scale = static_cast<A>(1 / (1 - power(own.beta1, calls)));
    square_scale = static_cast<A>(1 / (1 - power(own.beta2, calls)));
  }

  JO_SHARED A row_rate(A row_square) const { return rate / (square_root(row_square) + eps); }

  // Whether it keeps a square for each weight.
  JO_SHARED bool has_squares() const {
    return optimizer == Optimizer::kAdagrad || optimizer == Optimizer::kAdam;
  }

  // If so: the direction of the step for the gradient `g`. It moves the states on.
  template <class V>
  JO_SHARED V adapted(V g, V& mean, V& square) const {
    if (optimizer == Optimizer::kAdagrad) return g / (square_root(square += g * g) + eps);
    mean = mean * beta1 + g * gain1;
    square = square * beta2 + g * g * gain2;
    return mean * mean_scale / (square_root(square * square_scale) + eps);
  }

  template <class V>
  JO_SHARED V stepped(V weights, V direction, A own_rate) const {
    return weights * kept - direction * own_rate;
  }

  // Random bits follow from the step, table, row and column alone.
  JO_SHARED uint32_t row_seed(int table, int64_t row) const {
    return mixed(mixed(seed + static_cast<uint32_t>(table)) + static_cast<uint32_t>(row));
  }
  template <class U>
  static JO_SHARED U noise(uint32_t own_seed, U column) {
    return mixed(column * 0x9e3779b9u + own_seed);
  }

 private:
  static JO_SHARED double power(double base, uint64_t exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
    return result;
  }
};

// A table with its states, which are float64 if it is, and otherwise float32. Row-wise squares are
// one column.
struct Trained {
  Table table, means, squares;
  int number;
};

struct EmbeddingUpdate {
  Matrix cotangent;
  Bags bags;
  Settings settings;
  std::vector<Trained> trained;

  explicit EmbeddingUpdate(const declared::embedding_update_v1& call)
      : cotangent(call.cotangent.matrix()),
        bags(call, tables_of(call.tables), cotangent),
        settings{optimizer_of(call.optimizer),
                 call.lr.real(),
                 call.eps.real(),
                 call.beta1.real(),
                 call.beta2.real(),
                 call.weight_decay.real(),
                 call.rate ? call.rate->pointer() : nullptr,
                 bags.sums == DType::kFloat64,
                 pointer_cast<uint32_t>(call.step.pointer())} {
    expect(cotangent.dtype == bags.sums && (!call.rate || call.rate->dtype == bags.sums) &&
               call.step.dtype == DType::kInt32,
           "a cotangent and a rate of float32 or float64, and a step of int32");
    const size_t count = call.tables.size();
    const Optimizer kind = settings.optimizer;
    const bool is_adam = kind == Optimizer::kAdam;
    expect(call.means.size() == is_adam * count &&
               call.squares.size() == (is_adam || kind == Optimizer::kAdagrad) * count &&
               call.row_squares.size() == (kind == Optimizer::kRowwiseAdagrad) * count,
           "the states that the optimiser keeps");
    for (size_t i = 0; i < count; ++i) {
      const Table& table = bags.tables[i];
      const auto state = [&](std::span<const Array> arrays) {
        if (arrays.empty()) return Table();
        const Array& x = arrays[i];
        const Table own(x.rank == 1 ? Matrix{x.pointer(), x.shape[0], 1, x.dtype} : x.matrix());
        expect(own.rows == table.rows && (x.rank == 1 || own.width == table.width) &&
                   own.format == greater(table.format, Format::kFloat32),
               "states that fit their tables");
        return own;
      };
      trained.push_back({table, state(call.means),
                         state(call.squares.empty() ? call.row_squares : call.squares),
                         static_cast<int>(i)});
    }
  }

  // Threads would race for memory that is updated twice.
  void expect_distinct() const {
    std::vector<const char*> starts;
    for (const Trained& own : trained) {
      for (const Table& array : {own.table, own.means, own.squares}) {
        if (array.rows == 0 || array.width == 0) continue;
        expect(array.stride >= array.width * array.element_bytes(), "rows that do not overlap");
        starts.push_back(first_address(array.data));
      }
    }
    std::ranges::sort(starts);
    expect(std::ranges::adjacent_find(starts) == starts.end(),
           "each table and state once: features may share a table");
  }

 private:
  static Optimizer optimizer_of(std::string_view name) {
    if (name == "SGD") return Optimizer::kSgd;
    if (name == "Adagrad") return Optimizer::kAdagrad;
    if (name == "RowwiseAdagrad") return Optimizer::kRowwiseAdagrad;
    expect(name == "Adam", "a known optimiser");
    return Optimizer::kAdam;
  }
};

}  // namespace jagged
