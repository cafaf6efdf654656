"""Attention within segments."""

from __future__ import annotations

from ops_core import _checks as check
from ops_core._backend import Array, ArrayLike, Backend
from ops_core._ops.matmul import check_extent, factors
from ops_core._primitives.attention import JAGGED_ATTENTION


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
    check_extent(xp, op, "k", keys, 2, queries.shape[2], "like q")
    check.length(xp, op, "v", values, keys.shape[0], "one for each row of k")
    check_extent(xp, op, "v", values, 1, kv_heads, "one for each head of k")
    (queries,) = factors(xp, [queries], [keys, values])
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
