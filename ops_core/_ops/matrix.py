"""Matrix products and attention within segments."""

from __future__ import annotations

from collections.abc import Sequence

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Size, Tensor
from ops_core._primitives.matmul import matmul, outer


def factors(xp: AnyBackend, op: str, arrays: Sequence[Tensor]) -> list[Tensor]:
    """Floats in the dtype that they are multiplied in: autocast's, or else the promoted one."""
    lowered = []
    for x in arrays:
        dtype = xp.autocast_dtype(x)
        lowered.append(x if dtype is None else xp.cast(x, dtype))
    return check.promoted(xp, op, "its operands", lowered)


def _check_extent(
    xp: AnyBackend, op: str, name: str, x: Tensor, axis: int, expected: Size, reason: str
) -> None:
    if not xp.holds(x.shape[axis] == expected):
        what = f"have {expected} entries on axis {axis}, {reason}"
        raise ValueError(check.wrong(op, name, what, f"shape {tuple(x.shape)}"))


def jagged_matmul(
    xp: Backend[ArrayLike, Array],
    values: ArrayLike,
    offsets: ArrayLike,
    weights: ArrayLike,
    *,
    bias: ArrayLike | None = None,
) -> Array:
    """Multiplies each segment of `values [N, K]` by its own matrix of `weights [S, K, M]`.

    The result is `[N, M]`, with the segment's row of `bias [S, M]` added and 0 for slack. An empty
    segment's weights and bias are never used and get gradient 0. torch's autocast lowers this op.

    >>> values, offsets = array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]), array([0, 1, 3])
    >>> jagged_matmul(values, offsets, array([[[1.0], [1.0]], [[10.0], [0.0]]])).tolist()
    [[3.0], [30.0], [50.0]]
    """
    op = "jagged_matmul"
    x = check.array(xp, op, "values", values, check.FLOATS, 2)
    bounds = check.offsets(xp, op, "offsets", offsets)
    w = check.array(xp, op, "weights", weights, check.FLOATS, 3)
    check.length(xp, op, "weights", w, bounds.shape[0] - 1, "one for each segment")
    _check_extent(xp, op, "weights", w, 1, x.shape[1], "one for each column of values")
    if bias is None:
        x, w = factors(xp, op, (x, w))
        return matmul(xp, x, bounds, w, "jagged_matmul: offsets")
    b = check.array(xp, op, "bias", bias, check.FLOATS, 2)
    check.length(xp, op, "bias", b, w.shape[0], "one for each segment")
    _check_extent(xp, op, "bias", b, 1, w.shape[2], "one for each column of weights")
    x, w, b = factors(xp, op, (x, w, b))
    return matmul(xp, x, bounds, w, "jagged_matmul: offsets", bias=b)


def jagged_outer(
    xp: Backend[ArrayLike, Array], x: ArrayLike, y: ArrayLike, offsets: ArrayLike
) -> Array:
    """Sums the outer products of the rows of `x [N, K]` and `y [N, M]` within each segment.

    The result is `[S, K, M]`: `x[rows].T @ y[rows]` for each segment's rows, and 0 for an empty
    one. torch's autocast lowers this op.

    >>> x, y = array([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]), array([[1.0], [1.0], [10.0]])
    >>> jagged_outer(x, y, array([0, 2, 3])).tolist()
    [[[4.0], [6.0]], [[50.0], [60.0]]]
    """
    op = "jagged_outer"
    left = check.array(xp, op, "x", x, check.FLOATS, 2)
    right = check.array(xp, op, "y", y, check.FLOATS, 2)
    bounds = check.offsets(xp, op, "offsets", offsets)
    check.length(xp, op, "y", right, left.shape[0], "one for each row of x")
    left, right = factors(xp, op, (left, right))
    return outer(xp, left, right, bounds, "jagged_outer: offsets")
