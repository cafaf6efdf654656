"""Matrix products and attention within segments."""

from __future__ import annotations

from collections.abc import Sequence

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Size, Tensor
from ops_core._primitives.attention import JAGGED_ATTENTION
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


def jagged_attention(
    xp: Backend[ArrayLike, Array],
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    offsets: ArrayLike,
    *,
    kv_offsets: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    activation: str = "softmax",
) -> Array:
    """Attention within each segment, in memory that is linear in the number of rows.

    `q` is `[N, H, D]`, `k` is `[M, G, D]`, `v` is `[M, G, E]` and the result is `[N, H, E]`. `G`
    divides `H`, and head `h` uses head `h // (H // G)` of `k` and `v`. Their rows are cut by
    `kv_offsets`, or else by `offsets` like those of `q`. Scores are `scale * dot(q, k)`, and
    `scale` defaults to `D ** -0.5`.

    `causal` aligns the ends of a segment's queries and keys: the last query sees every key, and
    each one before it sees one fewer. `activation="silu"` weighs by `silu(score)` and does not
    normalise, as in HSTU. Slack and a query that sees no key give 0.

    Only first derivatives in reverse mode are offered. torch's autocast lowers this op.

    >>> q, v = array([[[0.0]], [[0.0]], [[0.0]]]), array([[[2.0]], [[4.0]], [[8.0]]])
    >>> jagged_attention(q, q, v, array([0, 2, 3]), causal=True).tolist()
    [[[2.0]], [[3.0]], [[8.0]]]
    """
    op = "jagged_attention"
    queries = check.array(xp, op, "q", q, check.FLOATS, 3)
    keys = check.array(xp, op, "k", k, check.FLOATS, 3)
    values = check.array(xp, op, "v", v, check.FLOATS, 3)
    bounds = check.offsets(xp, op, "offsets", offsets)
    if kv_offsets is None:
        kv_bounds, kv_name = bounds, "jagged_attention: offsets"
        check.length(xp, op, "k", keys, queries.shape[0], "like q, as there are no kv_offsets")
    else:
        kv_bounds = check.index(xp, op, "kv_offsets", kv_offsets)
        kv_name = "jagged_attention: kv_offsets"
        check.length(xp, op, "kv_offsets", kv_bounds, bounds.shape[0], "like offsets")
    heads, kv_heads = queries.shape[1], keys.shape[1]
    if not xp.holds(kv_heads != 0) or not xp.holds(heads % kv_heads == 0):
        expected = f"have a number of heads that divides the {heads} of q"
        raise ValueError(check.wrong(op, "k", expected, f"shape {tuple(keys.shape)}"))
    _check_extent(xp, op, "k", keys, 2, queries.shape[2], "like q")
    check.length(xp, op, "v", values, keys.shape[0], "one for each row of k")
    _check_extent(xp, op, "v", values, 1, kv_heads, "one for each head of k")
    queries, keys, values = factors(xp, op, (queries, keys, values))
    return xp.bind(
        JAGGED_ATTENTION,
        q=queries,
        k=keys,
        v=values,
        offsets=bounds,
        kv_offsets=kv_bounds,
        causal=check.flag(op, "causal", causal),
        silu=check.choice(op, "activation", activation, ("softmax", "silu")) == "silu",
        scale=None if scale is None else check.real(op, "scale", scale),
        name="jagged_attention: offsets",
        kv_name=kv_name,
    )[0]
