// The signature of the kernel that joins jagged arrays segment by segment, and takes them apart.
#pragma once

#include <string>
#include <vector>

#include "declared/join_segments_v2.h"
#include "kernels/jagged/bounds.h"

namespace jagged {

// (origin, K offsets [S + 1], K values [N_k, D]) -> (joined [N, D], its offsets [S + 1]), or
// `transposed`: (origin, K offsets, joined) -> (K values, the offsets of joined).
// The joined segments begin at the row origin[0]. Slack is 0. `names` has the subject of each
// part's offsets, one to a line, and `name` that of `origin`. Floats may be mixed.
struct JoinSegments {
  struct Part {
    Matrix values;
    Bounds bounds;
  };
  std::vector<Part> parts;
  Matrix joined;
  Index origin, joined_offsets;
  bool transposed, is_mixed = false;
  std::string_view name;

  explicit JoinSegments(const declared::join_segments_v2& call)
      : origin(call.origin.index()),
        joined_offsets(call.joined_offsets.index()),
        transposed(call.transposed),
        name(call.name) {
    const size_t count = call.offsets.size();
    const auto apart = transposed ? call.moved : call.values;
    const auto together = transposed ? call.values : call.moved;
    expect(count > 0 && origin.size > 0, "at least one part, and an origin");
    expect(apart.size() == count && together.size() == 1, "values for each part, and joined ones");
    joined = together[0].matrix();
    std::string_view names = call.names;
    for (size_t k = 0; k < count; ++k) {
      const Matrix values = apart[k].matrix();
      const std::string_view line = names.substr(0, names.find('\n'));
      names.remove_prefix(lesser(names.size(), line.size() + 1));
      const Bounds bounds = Bounds::of(call.offsets[k], values.rows, line);
      expect(values.width == joined.width, "rows of one width");
      is_mixed |= values.dtype != joined.dtype;
      expect(
          bounds.offsets.size == joined_offsets.size && bounds.offsets.wide == joined_offsets.wide,
          "offsets of one size and dtype");
      parts.push_back({values, bounds});
    }
    if (!is_mixed) return;
    dispatch_float(joined.dtype, [](auto) {});
    for (const Part& part : parts) dispatch_float(part.values.dtype, [](auto) {});
  }

  // The last row that a joined offset can name.
  int64_t limit() const { return lesser(joined.rows, joined_offsets.largest_value()); }
};

}  // namespace jagged
