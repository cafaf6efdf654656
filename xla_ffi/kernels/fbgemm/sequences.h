// The signatures of the kernels that make sequences of integers, checked, for every back end.
#pragma once

#include "declared/expand_permute_v1.h"
#include "declared/integer_cumsum_v1.h"
#include "runtime/grouping.h"

namespace jagged {

// terms [N] -> totals [N] or [N + 1]: running sums, which wrap. If `exclusive`, as it has to be for
// the longer result, they start at 0.
struct IntegerCumsum {
  Index terms, out;
  bool exclusive;

  explicit IntegerCumsum(const declared::integer_cumsum_v1& call)
      : terms(call.terms.index()), out(call.out.index()), exclusive(call.exclusive) {
    expect(out.wide == terms.wide && (out.size == terms.size || out.size == terms.size + exclusive),
           "a total for each term, of their dtype");
  }
};

// (permute [S], input_offsets [S + 1], output_offsets [S + 1]) -> [N]: for each row of segment `s`
// of the output, its row in segment permute[s] of the input, which is as long. Slack gets -1.
struct ExpandPermute {
  Index permute, input_offsets, output_offsets, out;

  static constexpr std::string_view kPermute = "expand_into_jagged_permute: permute",
                                    kInput = "expand_into_jagged_permute: input_offset",
                                    kOutput = "expand_into_jagged_permute: output_offset";

  explicit ExpandPermute(const declared::expand_permute_v1& call)
      : permute(call.permute.index()),
        input_offsets(call.input_offsets.index()),
        output_offsets(call.output_offsets.index()),
        out(call.out.index()) {
    expect(input_offsets.size > 0 && output_offsets.size == permute.size + 1,
           "one more offset than there are segments");
    expect(out.wide || !input_offsets.wide, "a result as wide as the offsets");
  }

  JO_SHARED Fault check_source(int64_t segment) const {
    return check_index(segment, permute[segment], input_offsets.size - 1);
  }

  // For a valid source.
  JO_SHARED Fault check_length(int64_t segment) const {
    const int64_t source = permute[segment], end = output_offsets[segment + 1];
    const auto length = static_cast<uint64_t>(input_offsets[source + 1]) - input_offsets[source];
    const auto expected = static_cast<int64_t>(output_offsets[segment] + length);
    return end == expected ? Fault{} : Fault{Fault::kMismatch, segment + 1, end, expected};
  }
};

}  // namespace jagged
