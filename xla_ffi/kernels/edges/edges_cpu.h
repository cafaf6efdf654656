#pragma once

#include "kernels/edges/signatures.h"
#include "kernels/shared/packed_cpu.h"

namespace jagged::cpu {

// Throws for the first bad edge. Returns whether any is slack by its source alone.
bool validate_edges(Pool& pool, const EdgeEnds& ends);

// The live edges, in order of their targets.
struct Edges {
  Ordering ordering;  // Its rows are edges.
  Index sources;      // By position.
  ScratchIndex own_sources;
};

Edges group_edges(Pool& pool, const EdgeEnds& ends);

// Writes the end of each edge that `order` names, or -1 for one that is out of range.
void gather_ends(Pool& pool, const Grouping& ends, const Index& order, const Index& out);

// A table whose rows are packed, and the row of it for each of some ids. Complex numbers are reals.
struct Lookup {
  Matrix table;
  Index rows;

  // If the table's rows are not packed, those that `ids` name are copied, and the rest of `ids`
  // become -1. So strides change no bit of a result.
  Lookup(Pool& pool, const Matrix& table, const Index& ids);

 private:
  Scratch<char> own_table_;
  ScratchIndex own_rows_;
};

}  // namespace jagged::cpu
