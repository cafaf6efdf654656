// Deterministic floating-point sums that many blocks add to, for the gradients of bias tables.
//
// Each sum is a Kulisch accumulator: a fixed-point number wide enough for every exponent. Terms are
// added to it exactly with integer atomics, so their order does not matter.
#pragma once

#include "runtime/cuda/kernel.cuh"

namespace jagged::cuda {

template <class A>
class ExactSums {
  using Digit = unsigned long long;
  using Bits = FloatBits<A>;
  // Each 64-bit digit takes 32 bits of a term, which leaves room for carries. The last digit holds
  // flags for infinities and NaN.
  static constexpr int kDigits = (2 * Bits::kBias + Bits::kFraction) / 32 + 3;

 public:
  // Small tables are replicated, so that fewer blocks contend for one address.
  ExactSums(Stream& stream, int64_t count)
      : count_(count), copies_(static_cast<int>(min<int64_t>(64, ceil_div(1 << 14, count + 1)))) {
    digits_ = stream.scratch<Digit>(copies_ * count * kDigits);
    stream.set_bytes(digits_, 0, copies_ * count * kDigits * sizeof(Digit));
  }

  JO_DEVICE void add(int64_t entry, A term) const {
    if (term == 0) return;
    Digit* digits = digits_ + (blockIdx.x % copies_ * count_ + entry) * kDigits;
    const uint64_t bits = bit_cast<Word<sizeof(A)>>(term), one = uint64_t{1} << Bits::kFraction;
    const int exponent = bits >> Bits::kFraction & (2 * Bits::kBias + 1);
    if (exponent > 2 * Bits::kBias) {
      atomicOr(digits + kDigits - 1, Digit{!(term < 0)} | Digit{!(term > 0)} << 1);
      return;
    }
    const uint64_t whole = (bits & (one - 1)) | (exponent > 0 ? one : 0);
    const int shift = max(exponent - 1, 0);
    uint64_t piece = whole << shift % 32 & 0xffffffff, rest = whole >> (32 - shift % 32);
    for (digits += shift / 32; piece | rest; ++digits, piece = rest & 0xffffffff, rest >>= 32) {
      atomicAdd(digits, term < 0 ? -piece : piece);
    }
  }

  JO_DEVICE A total(int64_t entry) const {
    Digit flags = 0;
    double sum = 0;
    for (int i = kDigits - 1; i >= 0; --i) {
      Digit digit = 0;
      for (int copy = 0; copy < copies_; ++copy) {
        const Digit copy_digit = digits_[(copy * count_ + entry) * kDigits + i];
        i == kDigits - 1 ? flags |= copy_digit : digit += copy_digit;
      }
      sum += ldexp(static_cast<double>(static_cast<int64_t>(digit)),
                   32 * i + 1 - Bits::kBias - Bits::kFraction);
    }
    return static_cast<A>(sum) + (flags & 1 ? highest<A>() : 0) + (flags & 2 ? lowest<A>() : 0);
  }

  void write(Stream& stream, const Matrix& table) const {
    for_each(stream, table.span(),
             [table, sums = *this] __device__(int64_t i) { table.as<A>()[i] = sums.total(i); });
  }

 private:
  Pointer<Digit> digits_;
  int64_t count_ = 0;
  int copies_ = 1;
};

// Adds up a thread's consecutive terms for the same entry, to save atomics.
template <class A>
class EntryAccumulator {
 public:
  JO_DEVICE void add(const ExactSums<A>& sums, int64_t entry, A term) {
    if (entry != entry_) flush(sums);
    entry_ = entry;
    sum_ += term;
  }

  JO_DEVICE void flush(const ExactSums<A>& sums) {
    sums.add(entry_, static_cast<A>(sum_));
    sum_ = 0;
  }

 private:
  int64_t entry_ = 0;
  double sum_ = 0;
};

}  // namespace jagged::cuda
