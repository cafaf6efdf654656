"""Merges several lookups into one, so that an update sums all uses of a row before it steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from ops_core._backend import AnyBackend, Tensor
from ops_core._primitives.embedding.bags import Bags, Uses, joined

# A lookup's batch, and the cotangent of its result.
Use: TypeAlias = tuple[Bags, Tensor]

# A batch is cut into at most this many parts, each of which repeats all its features.
_MAX_PARTS = 64


def merged(xp: AnyBackend, uses: Sequence[Use], widths: Sequence[int]) -> Use:
    """Merges lookups into one with the same gradients.

    All must read the same tables, of `widths`.

    The merged lookup has the features of all of them. Every feature needs the same number of bags,
    so a batch of another size is cut into parts of the common size. Each part counts as new
    features, and the last is filled with empty bags.
    """
    if len(uses) == 1:
        return uses[0]
    uses = [_without_slack(xp, *_pooled(xp, *use)) for use in uses]
    size = _common_size(uses)
    batches, cotangents = zip(*[_in_parts(xp, *use, widths, size) for use in uses])
    starts, end = [], 0
    for bags in batches:
        starts.append(xp.cast(bags.offsets[:-1], "int64") + end)
        end += bags.indices.shape[0]
    weights = [
        xp.full(x.indices.shape, 1, g.dtype, g) if x.weights is None else x.weights
        for x, g in zip(batches, cotangents)
    ]
    whole = Bags(
        xp.concat([x.indices for x in batches], 0),
        xp.concat([*starts, xp.full((1,), end, "int64", starts[0])], 0),
        xp.concat(weights, 0) if any(x.weights is not None for x in batches) else None,
        joined([x.features for x in batches]),
        joined([x.reduce for x in batches]),
        batches[0].op,
        ignores=any(x.ignores for x in batches),
    )
    return whole, xp.concat(cotangents, 1)


def _pooled(xp: AnyBackend, bags: Bags, cotangent: Tensor) -> Use:
    """Rewrites an unpooled lookup as a pooled one.

    Each table becomes a feature with one bag for each id, which holds padding if the id belongs to
    another table.
    """
    if bags.pools():
        return bags, cotangent
    tables, count = list(dict.fromkeys(bags.tables())), bags.indices.shape[0]
    # `by_feature` gives slack 0, so the tables are numbered from 1 here.
    table = Uses(xp, bags, [0] * (max(tables) + 1)).by_feature([x + 1 for x in bags.tables()])
    pooled = bags.with_(
        indices=xp.concat([xp.where(table == x + 1, bags.indices, -1) for x in tables], 0),
        offsets=xp.arange(len(tables) * count + 1, "int64", cotangent),
        weights=None if bags.weights is None else xp.concat([bags.weights] * len(tables), 0),
        features=joined(tables),
        reduce=joined(["sum"] * len(tables)),
    )
    return pooled, xp.concat([cotangent] * len(tables), 1)


def _without_slack(xp: AnyBackend, bags: Bags, cotangent: Tensor) -> Use:
    """Turns slack ids into padding, as joining batches puts them inside a neighbouring bag."""
    positions = xp.arange(bags.indices.shape[0], "int64", cotangent)
    is_inside = (positions >= bags.offsets[0]) & (positions < bags.offsets[-1])
    return bags.with_(indices=xp.where(is_inside, bags.indices, -1)), cotangent


def _common_size(uses: Sequence[Use]) -> int:
    """Chooses the common batch size for which the padded cotangents are smallest."""
    shapes = [g.shape for _, g in uses]
    min_size = max(1, -(-max(rows for rows, _ in shapes) // _MAX_PARTS))
    return min(
        {max(rows, min_size) for rows, _ in shapes},
        key=lambda size: (sum(-(-rows // size) * size * width for rows, width in shapes), -size),
    )


def _in_parts(
    xp: AnyBackend, bags: Bags, cotangent: Tensor, widths: Sequence[int], size: int
) -> Use:
    (rows, width), offsets, count = cotangent.shape, bags.offsets, len(bags.tables())
    if rows == size:
        return bags, cotangent
    parts = max(1, -(-rows // size))
    missing = parts * size - rows
    ends = offsets[rows::rows] if rows else xp.broadcast_to(offsets, (count,))
    empty_bags = xp.broadcast_to(ends[:, None], (count, missing))
    starts = xp.concat([offsets[:-1].reshape((count, rows)), empty_bags], 1)
    padded = xp.concat([cotangent, xp.full((missing, width), 0, cotangent.dtype, cotangent)], 0)
    blocks, column = [], 0
    for table in bags.tables():
        block = padded[:, column : column + widths[table]].reshape((parts, size, widths[table]))
        blocks.append(xp.moveaxis(block, 0, 1).reshape((size, parts * widths[table])))
        column += widths[table]
    cut = bags.with_(
        offsets=xp.concat([starts.reshape((count * parts * size,)), offsets[-1:]], 0),
        features=joined([x for x in bags.tables() for _ in range(parts)]),
        reduce=joined([x for x in bags.reduce.split(",") for _ in range(parts)]),
    )
    return cut, xp.concat(blocks, 1)
