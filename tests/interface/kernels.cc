// The kernels of declarations.py, for float32.
#include "declared/add_rows_v1.h"
#include "declared/add_rows_v2.h"
#include "runtime/cpu/kernel.h"

namespace jagged::cpu {
namespace {

void add_rows(const auto& call, float scale, const Array* weights) {
  const Matrix table = call.table.matrix(), rows = call.rows.matrix();
  const Grouping ids = call.ids.of(rows.rows, table.rows);
  expect(table.dtype == DType::kFloat32 && rows.has_rows_like(table), "rows of float32");
  for (int64_t row = 0; row < rows.rows; ++row)
    throw_if(ids.name, ids.check_id(row, ids.array[row]));
  for (int64_t row = 0; row < rows.rows; ++row) {
    const float factor = scale * (weights ? weights->matrix().as<float>()[row] : 1);
    for (int64_t column = 0; column < rows.width; ++column) {
      table.as<float>()[ids.array[row] * table.stride + column] +=
          factor * rows.as<float>()[row * rows.width + column];
    }
  }
}

}  // namespace

JO_CPU_KERNEL(add_rows_v1) { add_rows(call, 1, nullptr); }

JO_CPU_KERNEL(add_rows_v2) {
  add_rows(call, call.scale.real(), call.weights);
  int64_t total = 0;
  for (const Array& prepared : call.ids.prepared) {
    for (int64_t i = 0; i < prepared.size(); ++i) total += prepared.index()[i];
  }
  call.total.index().set(0, total);
}

}  // namespace jagged::cpu
