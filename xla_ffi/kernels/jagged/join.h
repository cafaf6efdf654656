// The signature of the kernel that joins jagged arrays segment by segment, and takes them apart.
#pragma once

#include <string>
#include <vector>

#include "kernels/jagged/bounds.h"

namespace jagged {

// (origin, K offsets [S + 1], K values [N_k, D]) -> (joined [N, D], its offsets [S + 1]), or
// `transposed`: (origin, K offsets, joined) -> (K values, the offsets of joined).
// The joined segments begin at the row origin[0]. Slack is 0. `names` has the subject of each
// part's offsets, one to a line, and `name` that of `origin`.
struct JoinSegments {
  struct Part {
    Matrix values;
    Bounds bounds;
  };
  std::vector<Part> parts;
  Matrix joined;
  Index origin, joined_offsets;
  bool transposed;
  std::string_view name;

  explicit JoinSegments(const Call& call)
      : origin(call.input(0).index()),
        joined_offsets(call.output(call.outputs.size() - 1).index()),
        transposed(call.flag("transposed")),
        name(call.text("name")) {
    const size_t count = transposed ? call.outputs.size() - 1 : call.inputs.size() / 2;
    expect(count > 0 && origin.size > 0, "at least one part, and an origin");
    expect(transposed || call.outputs.size() == 2, "two results");
    joined = (transposed ? call.input(1 + count) : call.output(0)).matrix();
    std::string_view names = call.text("names");
    for (size_t k = 0; k < count; ++k) {
      const Matrix values = (transposed ? call.output(k) : call.input(1 + count + k)).matrix();
      const std::string_view line = names.substr(0, names.find('\n'));
      names.remove_prefix(lesser(names.size(), line.size() + 1));
      const Bounds bounds = Bounds::of(call.input(1 + k), values.rows, line);
      expect(values.has_rows_like(joined), "rows of one width and dtype");
      expect(
          bounds.offsets.size == joined_offsets.size && bounds.offsets.wide == joined_offsets.wide,
          "offsets of one size and dtype");
      parts.push_back({values, bounds});
    }
  }

  // The last row that a joined offset can name.
  int64_t limit() const { return lesser(joined.rows, joined_offsets.largest_value()); }
};

}  // namespace jagged
