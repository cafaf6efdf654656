"""How rows are assigned to segments. Kernels take it as one operand."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from ops_core._backend import Size, Tensor

# A grouping is CSR offsets, or an id for each row. The three kinds of ids differ in which ids out
# of range are slack and not bad data: all for "ids", only -1 for "padded", none for "strict".
Kind: TypeAlias = Literal["offsets", "ids", "padded", "strict"]


class Grouping(NamedTuple):
    array: Tensor
    kind: Kind
    name: str  # For messages, as in "scatter: index".
    # Arrays that were computed from the ids in advance, and are passed along with them. `Segments`
    # have order, offsets and outside. An end of `Edges` has order, offsets, neighbors and degrees.
    prepared: tuple[Tensor, ...] = ()

    def prepared_segments(self) -> Size:
        return self.prepared[1].shape[-1] - 1

    def with_ids(self, ids: Tensor) -> Grouping:
        return Grouping(ids, self.kind, self.name)
