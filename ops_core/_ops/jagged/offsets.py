"""Converting between lengths, offsets and a number for each row."""

from __future__ import annotations

from typing import Any

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Tensor
from ops_core._primitives.jagged.labels import label_rows
from ops_core._primitives.jagged.plans import LENGTHS_TO_OFFSETS
from ops_core._sizes import result_rows


def lengths_to_offsets(xp: Backend[ArrayLike, Array], lengths: ArrayLike) -> Array:
    """The offsets of segments that have the given lengths.

    Args:
        lengths: `[S]`. A negative length, or a total that overflows the dtype, is bad data.

    Returns:
        `[S + 1]`, starting at 0.

    >>> lengths_to_offsets(array([2, 0, 3])).tolist()
    [0, 2, 2, 5]
    """
    op = "lengths_to_offsets"
    counts = check.index(xp, op, "lengths", lengths)
    return xp.bind(LENGTHS_TO_OFFSETS, lengths=counts, name=f"{op}: lengths")[0]


def offsets_to_segment_ids(
    xp: Backend[ArrayLike, Array], offsets: ArrayLike, capacity: int | None = None
) -> Array:
    """The segment of each row.

    Args:
        offsets: `[S + 1]`.
        capacity: The number of rows. The default is `offsets[-1]`.

    Returns:
        `[capacity]`. Slack gives -1.

    >>> offsets_to_segment_ids(array([0, 2, 2, 5]), capacity=6).tolist()
    [0, 0, 2, 2, 2, -1]
    """
    return _labels(xp, "offsets_to_segment_ids", offsets, capacity, positions=False)


def offsets_to_positions(
    xp: Backend[ArrayLike, Array], offsets: ArrayLike, capacity: int | None = None
) -> Array:
    """The place of each row within its segment.

    Args:
        offsets: `[S + 1]`.
        capacity: The number of rows. The default is `offsets[-1]`.

    Returns:
        `[capacity]`. Slack gives -1.

    >>> offsets_to_positions(array([0, 2, 2, 5]), capacity=6).tolist()
    [0, 1, 0, 1, 2, -1]
    """
    return _labels(xp, "offsets_to_positions", offsets, capacity, positions=True)


def _labels(xp: AnyBackend, op: str, offsets: Any, capacity: Any, positions: bool) -> Tensor:
    bounds = check.offsets(xp, op, "offsets", offsets)
    rows = result_rows(xp, op, "capacity", capacity, bounds, like=bounds)
    return label_rows(xp, bounds, rows, f"{op}: offsets", positions, capacity is not None)
