"""Joining and splitting jagged arrays, segment by segment."""

from __future__ import annotations

from collections.abc import Sequence

from ops_core import _checks as check
from ops_core._arrays import as_matrix, with_rows_like
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Tensor
from ops_core._ops.jagged.selection import (
    checked_jagged,
    for_each_segment,
    longest_possible,
    plan_slice,
)
from ops_core._ops.shared.static_lists import entries
from ops_core._primitive import widest
from ops_core._primitives.jagged.join import JOIN_SEGMENTS
from ops_core._sizes import result_rows


def jagged_concat(
    xp: Backend[ArrayLike, Array],
    values_list: Sequence[ArrayLike],
    offsets_list: Sequence[ArrayLike],
) -> tuple[Array, Array]:
    """Joins jagged arrays segment by segment: segment `s` of each input, one after another.

    Args:
        values_list: Each input's values, `[N, ...]` with its own `N`.
        offsets_list: Each input's offsets, `[S + 1]` with the same `S`.

    Returns:
        `values` and `offsets [S + 1]`. The capacity is the sum of the inputs'.

    >>> values, offsets = jagged_concat(
    ...     [array([1, 2, 3]), array([8, 9])], [array([0, 2, 3]), array([0, 1, 2])]
    ... )
    >>> values.tolist(), offsets.tolist()
    ([1, 2, 8, 3, 9], [0, 3, 5])
    """
    op = "jagged_concat"
    count = len(check.sequence(op, "values_list", values_list))
    if count == 0:
        raise ValueError(check.wrong(op, "values_list", "have at least one array", "none"))
    if len(check.sequence(op, "offsets_list", offsets_list)) != count:
        expected = f"have {count} arrays, as values_list has"
        raise ValueError(check.wrong(op, "offsets_list", expected, len(offsets_list)))
    parts = [check.rows(xp, op, f"values_list[{i}]", x) for i, x in enumerate(values_list)]
    names = [f"offsets_list[{i}]" for i in range(count)]
    bounds = [check.offsets(xp, op, name, x) for name, x in zip(names, offsets_list)]
    first, rows = parts[0], parts[0].shape[0]
    for i in range(1, count):
        check.length(xp, op, names[i], bounds[i], bounds[0].shape[0], "as offsets_list[0] has")
        _check_rows_alike(xp, op, f"values_list[{i}]", parts[i], first)
        rows = rows + parts[i].shape[0]
    parts, common = check.mixable(xp, op, "values_list", parts)
    dtype = widest(*bounds)
    out, out_offsets = xp.bind(
        JOIN_SEGMENTS,
        origin=xp.full((1,), 0, dtype, bounds[0]),
        offsets=[x if x.dtype == dtype else xp.cast(x, dtype) for x in bounds],
        values=[as_matrix(x) for x in parts],
        dtypes=None if all(xp.dtype(x) == common for x in parts) else common,
        rows=(rows,),
        name=f"{op}: offsets_list",
        names="\n".join([f"{op}: {name}" for name in names]),
    )
    return with_rows_like(out, first), out_offsets


def jagged_split(
    xp: Backend[ArrayLike, Array],
    values: ArrayLike,
    offsets: ArrayLike,
    left_lengths: int | ArrayLike,
    *,
    capacities: Sequence[int | None] | None = None,
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Cuts each segment `x` into `x[:left_length]` and `x[left_length:]`.

    Args:
        values: `[N, ...]`.
        offsets: `[S + 1]`.
        left_lengths: `[S]`, or one int for all. A length is not negative, and may pass its
            segment's end.
        capacities: A pair: the number of rows of each result. The default is the number on each
            side.

    Returns:
        The `(values, offsets)` of the heads, and those of the tails.

    >>> (heads, head_offsets), (tails, tail_offsets) = jagged_split(
    ...     array([1, 2, 3, 4, 5]), array([0, 2, 2, 5]), array([1, 0, 2])
    ... )
    >>> heads.tolist(), head_offsets.tolist(), tails.tolist(), tail_offsets.tolist()
    ([1, 3, 4], [0, 1, 1, 3], [2, 5], [0, 1, 1, 2])
    """
    op, name = "jagged_split", "left_lengths"
    x, bounds = checked_jagged(xp, op, values, offsets)
    cuts = for_each_segment(xp, op, name, left_lengths, bounds)
    given = (None, None) if capacities is None else entries(op, "capacities", capacities)
    if len(given) != 2:
        raise ValueError(check.wrong(op, "capacities", "have 2 entries", len(given)))
    nothing = xp.full((1,), 0, bounds.dtype, bounds)
    everything = xp.full((1,), longest_possible(bounds), bounds.dtype, bounds)
    _, heads = plan_slice(xp, op, x, bounds, nothing, cuts, name, given[0], "capacities[0]")
    _, tails = plan_slice(xp, op, x, bounds, cuts, everything, name, given[1], "capacities[1]")
    left, right, _ = xp.bind(
        JOIN_SEGMENTS,
        origin=bounds,
        offsets=[heads, tails],
        values=[as_matrix(x)],
        rows=(
            result_rows(xp, op, "capacities", given[0], heads, x),
            result_rows(xp, op, "capacities", given[1], tails, x),
        ),
        transposed=True,
        name=f"{op}: offsets",
        names=f"{op}: offsets\n{op}: offsets",
    )
    return (with_rows_like(left, x), heads), (with_rows_like(right, x), tails)


def _check_rows_alike(xp: AnyBackend, op: str, name: str, x: Tensor, first: Tensor) -> None:
    alike = x.ndim == first.ndim
    for extent, expected in zip(x.shape[1:], first.shape[1:]):
        alike = alike and xp.holds(extent == expected)
    if not alike:
        expected = f"have rows of shape {tuple(first.shape[1:])}, as values_list[0] has"
        raise ValueError(check.wrong(op, name, expected, f"shape {tuple(x.shape)}"))
