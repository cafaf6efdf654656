"""How rows are assigned to segments. Kernels take it as one operand."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from ops_core._backend import Tensor

# Of ids out of range, "ids" takes all as slack, "padded" only -1, and "strict" none.
Kind: TypeAlias = Literal["offsets", "ids", "padded", "strict"]


class Grouping(NamedTuple):
    array: Tensor
    kind: Kind
    name: str  # For messages, as in "scatter: index".
    # Index vectors that were worked out from `array` beforehand. They go wherever it goes.
    prepared: tuple[Tensor, ...] = ()
