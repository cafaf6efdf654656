#include "kernels/jagged/padding.h"

#include "kernels/jagged/bounds_cpu.h"
#include "kernels/rows/writer_cpu.h"

namespace jagged::cpu {

JO_CPU_KERNEL(pad_rows_v1) {
  const Padding given = Padding::to_padded(call);
  validate(pool, given.bounds);
  const int64_t bytes = given.values.row_bytes(), slot_bytes = given.length * bytes;
  parallel_for(pool, given.slots * slot_bytes, kTaskBytes, [&](int64_t begin, int64_t end) {
    const Padding args = given;
    const Source values(args.values);
    int64_t slot = begin / slot_bytes;
    for (Writer out(args.padded.as<char>(), begin, end, slot * slot_bytes, given.fill);
         !out.is_done(); ++slot) {
      const Range held = args.held_by(slot);
      if (args.right) out.fill(slot_bytes - held.length * bytes);
      out.copy(values, held.start * bytes, held.length * bytes);
      if (!args.right) out.fill(slot_bytes - held.length * bytes);
    }
  });
}

JO_CPU_KERNEL(unpad_rows_v1) {
  const Padding args = Padding::to_jagged(call);
  validate(pool, args.bounds);
  const Source padded(args.padded);
  const int64_t bytes = args.values.row_bytes();
  const Index offsets = args.bounds.offsets;
  write_segments(pool, args.values, offsets, args.fill, [=](Writer& out, int64_t segment) {
    const int64_t rows = offsets[segment + 1] - offsets[segment];
    const Range kept = args.holding(segment, rows);
    if (args.right && kept.length < rows) out.fill((rows - kept.length) * bytes);
    out.copy(padded, kept.start * bytes, kept.length * bytes);
    if (!args.right && kept.length < rows) out.fill((rows - kept.length) * bytes);
  });
}

}  // namespace jagged::cpu
