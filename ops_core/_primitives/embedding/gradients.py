"""Dense gradients of embedding tables, computed with the edge kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import Spec
from ops_core._grouping import Grouping, Kind
from ops_core._primitive import Wanted
from ops_core._primitives.edges import EdgeEnds, sum_by_source
from ops_core._primitives.embedding.bags import Bags, Uses

# A pass over the ids costs about as much as writing this many numbers for each id.
_COST_OF_AN_ID = 8
# Summing a row takes about the same time for any width up to this.
_NARROW = 16


def table_gradients(
    xp: AnyBackend,
    bags: Bags,
    tables: Sequence[Tensor],
    widths: Sequence[Size],
    cotangent: Tensor,
    wanted: Wanted,
) -> list[Tensor | None]:
    """The gradients of the wanted tables, from a `cotangent` in the accumulation dtype."""
    uses = Uses(xp, bags, [table.shape[-2] for table in tables])
    weights = uses.as_sums(cotangent).weights
    gradients: list[Tensor | None] = [None] * len(tables)
    for stack in _stacks(xp, bags, tables, uses.count, wanted):
        first, starts, height = tables[stack[0]], {}, 0
        for table in stack:
            starts[table], height = height, height + tables[table].shape[-2]
        width = max([widths[table] for table in stack])
        terms, places = _terms(xp, bags, uses, widths, cotangent, stack, width)
        edges = EdgeEnds(_rows(xp, bags, uses, starts, height), Grouping(places, "ids", bags.op))
        whole = sum_by_source(
            xp,
            terms,
            terms,
            edges,
            Spec((height, width), first.dtype),
            None if weights is None else weights[..., None],
            wanted[f"tables[{stack[0]}]"],
        )
        for table, start in starts.items():
            stop = start + tables[table].shape[-2]
            gradients[table] = whole[..., start:stop, : widths[table]] if stack[1:] else whole
    return gradients


def _stacks(
    xp: AnyBackend, bags: Bags, tables: Sequence[Tensor], ids: Size, wanted: Wanted
) -> list[list[int]]:
    """Groups tables into stacks, whose gradients are each computed as one array.

    Each stack takes a pass over all ids, so small tables share one if they have the same dtype and
    their widths round up to the same power of two. Padding them to the widest then at most doubles
    the work.
    """
    stacks: dict[Any, list[int]] = {}
    read = bags.tables()
    for number, table in enumerate(tables):
        if (summed := wanted.get(f"tables[{number}]")) is None:
            continue
        height, width = table.shape[-2:]
        is_known = xp.is_static(height) and xp.is_static(width) and xp.is_static(ids)
        is_small = is_known and height * width < _COST_OF_AN_ID * ids
        kind: Any = number
        if is_small and number in read:
            kind = (max(width, _NARROW) - 1).bit_length(), xp.dtype(table), summed
        stacks.setdefault(kind, []).append(number)
    return list(stacks.values())


def _rows(
    xp: AnyBackend, bags: Bags, uses: Uses, starts: Mapping[int, Size], height: Size
) -> Grouping:
    """Each id's row in a stack. An id that is outside its table is outside the stack too."""
    ids = xp.cast(bags.indices, "int64")
    if len(starts) > 1:
        outside = xp.where(ids < 0, ids, ids - uses.height + height)
        inside = ids + uses.by_feature([starts.get(table, 0) for table in bags.tables()])
        ids = xp.where(uses.is_live, inside, outside)
    is_in_stack = uses.by_feature([int(table in starts) for table in bags.tables()]) != 0
    kind: Kind = "ids" if bags.ignores else "padded"
    return Grouping(xp.where(is_in_stack, ids, -1), kind, f"{bags.op}: indices")


def _terms(
    xp: AnyBackend,
    bags: Bags,
    uses: Uses,
    widths: Sequence[Size],
    cotangent: Tensor,
    stack: Sequence[int],
    width: Size,
) -> tuple[Tensor, Tensor]:
    """The stack's columns of the cotangent as a matrix of `width`, and each id's row in that."""
    if not bags.pools() and stack[0] in bags.tables():
        places = xp.arange(uses.count, "int64", cotangent)
        return cotangent, places.reshape((*[1] * (cotangent.ndim - 2), uses.count))
    blocks: list[Tensor] = []
    shifts, column = [], 0
    for feature, table in enumerate(bags.tables()):
        shifts.append((len(blocks) - feature) * bags.batch_size())
        if table in stack:
            block = cotangent[..., column : column + widths[table]]
            if stack[1:] and widths[table] < width:
                zeros = xp.full((*block.shape[:-1], width - widths[table]), 0, block.dtype, block)
                block = xp.concat([block, zeros], -1)
            blocks.append(block)
        column = column + widths[table]
    if not blocks:  # No feature reads it.
        shape = (*cotangent.shape[:-2], 0, width)
        blocks = [xp.full(shape, 0, cotangent.dtype, cotangent)]
    terms = xp.concat(blocks, -2) if blocks[1:] else blocks[0]
    return terms, xp.cast(uses.bag, "int64") + uses.by_feature(shifts)
