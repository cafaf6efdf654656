"""The eager fast path for a module's lookup, which calls the kernel without a public op."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ops_core._ops.embedding.arguments import with_batch
from ops_core._primitives.embedding.bags import Bags
from ops_core._primitives.embedding.lookup import lookup
from ops_torch._fast_path.shortcuts import shortcut
from ops_torch._fast_path.tracer import Extent, NoRecipe
from ops_torch._tables.parameter import SteppedTable


class _Multiple(Extent):
    """A size that is a known multiple, so that dividing it by the number of features is exact."""

    def __floordiv__(self, divisor: int) -> Extent:
        if (self.times, self.plus) != (divisor, 0):
            raise NoRecipe
        return Extent(self.argument)

    def __mod__(self, divisor: int) -> int:
        if (self.times, self.plus) != (divisor, 0):
            raise NoRecipe
        return 0


def _op(xp: Any, capacity: Any, dtype: str, bits: str, *flat: Any) -> Any:
    """The lookup to trace. The batch size is named `capacity`, as that keeps it symbolic."""
    count = len(Bags._fields)
    bags, tables = Bags(*flat[:count]), flat[count:]
    entries = _Multiple(capacity.argument, 1, len(bags.tables()))
    xp.holds(entries == bags.offsets.shape[0])
    offsets = replace(bags.offsets, shape=(entries,))
    return lookup(
        xp, with_batch(xp, bags, bags.indices, offsets, bags.weights), tables, bits, dtype
    )


_shortcut = shortcut(_op)


def fast_lookup(bags: Bags, tables: Sequence[Tensor], dtype: str, bits: str = "") -> Tensor | None:
    """The result for an unchecked batch, without a gradient. None if no recipe covers the call."""
    if type(bags.offsets) is not Tensor or bags.offsets.ndim != 1:
        return None
    plain = tables if bits else [x.data if type(x) is SteppedTable else x for x in tables]
    return _shortcut((bags.batch_size(), dtype, bits, *bags, *plain), {})
