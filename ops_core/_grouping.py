"""How rows are assigned to segments. Kernels take it as one operand."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from ops_core._backend import Size, Tensor

# Of ids out of range, "ids" takes all as slack, "padded" only -1, and "strict" none.
Kind: TypeAlias = Literal["offsets", "ids", "padded", "strict"]


class Grouping(NamedTuple):
    array: Tensor
    kind: Kind
    name: str  # For messages, as in "scatter: index".
    # For `Segments`: order, offsets and outside. For an end of `Edges`: order, offsets, neighbors
    # and degrees. They go wherever `array` goes.
    prepared: tuple[Tensor, ...] = ()

    @property
    def prepared_segments(self) -> Size:
        return self.prepared[1].shape[-1] - 1

    def with_ids(self, ids: Tensor) -> Grouping:
        return Grouping(ids, self.kind, self.name)
