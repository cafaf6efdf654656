// The operands, results and parameters of attention, checked, and its rules, for every back end.
#pragma once

#include "declared/jagged_attention_backward_v1.h"
#include "declared/jagged_attention_v1.h"
#include "kernels/matmul/signatures.h"
#include "runtime/math.h"

namespace jagged {

// One segment, without its leading queries that see no key. For each head of k and v, the heads
// of q that share it are laid end to end: a "query" is number `row * group + head in the group`.
struct AttentionSegment {
  int64_t first_row, rows, first_key, keys, group;
  bool causal;

  JO_SHARED int64_t queries() const { return rows * group; }

  // A query sees this many keys, from the segment's first on.
  JO_SHARED int64_t keys_seen_by(int64_t query) const {
    return causal ? lesser(keys, query / group + 1 + keys - rows) : keys;
  }

  JO_SHARED int64_t first_query_to_see(int64_t key) const {
    return causal ? greater<int64_t>(0, key - (keys - rows)) * group : 0;
  }
};

// What both directions take: q [N, H, D], k [M, G, D], v [M, G, E], offsets and kv_offsets.
struct AttentionInputs {
  Stack q, k, v;
  Index offsets, kv_offsets;
  int64_t group;
  double scale;
  bool causal, silu;
  std::string_view name, kv_name;

  explicit AttentionInputs(const auto& call)
      : q(Stack::of(call.q)),
        k(Stack::of(call.k)),
        v(Stack::of(call.v)),
        offsets(call.offsets.index()),
        kv_offsets(call.kv_offsets.index()),
        group(k.rows > 0 ? q.rows / k.rows : 0),
        scale(call.scale ? call.scale->real()
                         : 1 / std::sqrt(static_cast<double>(greater<int64_t>(q.width, 1)))),
        causal(call.causal),
        silu(call.silu),
        name(call.name),
        kv_name(call.kv_name) {
    expect_stored_for(q.dtype, k.dtype);
    expect_stored_for(q.dtype, v.dtype);
    expect(k.width == q.width && v.count == k.count && v.rows == k.rows && group * k.rows == q.rows,
           "q, k and v of matching shapes");
    expect(offsets.size > 0 && kv_offsets.size == offsets.size, "as many kv_offsets as offsets");
  }

  JO_SHARED int64_t segments() const { return offsets.size - 1; }

  // The segment that has rows begin:end of q, and rows first_key:last_key of k and v.
  JO_SHARED AttentionSegment segment(int64_t begin, int64_t end, int64_t first_key,
                                     int64_t last_key) const {
    const int64_t keys = last_key - first_key;
    const int64_t rows = causal || keys == 0 ? lesser(end - begin, keys) : end - begin;
    return {end - rows, rows, first_key, keys, group, causal};
  }

  // For valid offsets.
  JO_SHARED AttentionSegment segment(int64_t s) const {
    return segment(offsets[s], offsets[s + 1], kv_offsets[s], kv_offsets[s + 1]);
  }

 protected:
  void expect_results(const Stack& out, const Stack& norms) const {
    const DType wide = q.dtype == DType::kFloat64 ? q.dtype : DType::kFloat32;
    expect(out.is_like({nullptr, q.count, q.rows, v.width, q.dtype}) &&
               norms.is_like({nullptr, q.count, q.rows, 2, wide}),
           "a result and two norms for each head of each row");
  }
};

// -> (out [N, H, E], norms [N, H, 2]). A softmax weight is exp(score - norms[0]) * norms[1]: kept
// apart, the two lose no digits to a large score. Slack gets 0 in both.
struct Attention : AttentionInputs {
  Stack out, norms;

  explicit Attention(const declared::jagged_attention_v1& call)
      : AttentionInputs(call), out(Stack::of(call.out)), norms(Stack::of(call.norms)) {
    expect_results(out, norms);
  }
};

// (..., out, norms, the cotangent of out) -> the gradients of q, k and v.
struct AttentionBackward : AttentionInputs {
  Stack out, norms, d_out, d_q, d_k, d_v;

  explicit AttentionBackward(const declared::jagged_attention_backward_v1& call)
      : AttentionInputs(call),
        out(Stack::of(call.out)),
        norms(Stack::of(call.norms)),
        d_out(Stack::of(call.d_out)),
        d_q(Stack::of(call.d_q)),
        d_k(Stack::of(call.d_k)),
        d_v(Stack::of(call.d_v)) {
    expect_results(out, norms);
    expect(d_out.is_like(out) && d_q.is_like(q) && d_k.is_like(k) && d_v.is_like(v),
           "derivatives that are like their arrays");
  }
};

// Where a running maximum starts. It is finite, so that scores of -inf get the weight 0.
template <class V>
JO_SHARED V lowest_peak() {
  return constant<V>(sizeof(Lane<V>) == 4 ? -0x1.fffffep127 : -0x1.fffffffffffffp1023);
}

template <class V>
JO_SHARED V sigmoid(V score) {
  return 1 / (1 + exponential(-score));
}

// A key's weight in a query's result, and the gradient of their score.
template <class V>
struct Weighed {
  V weight, d_score;
};

template <class V>
JO_SHARED Weighed<V> weigh_by_silu(V score, V d_weight) {
  const V gate = sigmoid(score), weight = score * gate;
  return {weight, d_weight * (gate + weight * (1 - gate))};
}

// `mean` is that of d_weight under the weights, which is the dot product of out and d_out.
template <class V>
JO_SHARED Weighed<V> weigh_by_softmax(V score, V d_weight, V peak, V inverse_total, V mean) {
  const V weight = exponential(score - peak) * inverse_total;
  return {weight, weight * (d_weight - mean)};
}

}  // namespace jagged
