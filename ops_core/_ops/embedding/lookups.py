"""Reading embedding tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ops_core._backend import Array, ArrayLike, Backend
from ops_core._ops.embedding.arguments import checked_lookup, float_name
from ops_core._ops.embedding.quantized import Quantized
from ops_core._primitives.embedding import lookup as kernels


def lookup(
    xp: Backend[ArrayLike, Array],
    tables: Sequence[ArrayLike | Quantized],
    indices: ArrayLike,
    offsets: ArrayLike,
    *,
    features: Sequence[int] | None = None,
    weights: ArrayLike | None = None,
    reduce: str | Sequence[str] = "sum",
    out_of_range: str = "raise",
    feature_names: Sequence[str] | None = None,
    dtype: Any = None,
) -> Array:
    """Looks up a batch of ids in many tables at once, and pools each bag's rows.

    Each table is `[V, D]`, with its own height, width and float dtype, or is `Quantized`. `offsets
    [F * B + 1]` cuts `indices [N]` into `B` bags for the first feature, then `B` for the next, and
    so on. `features[f]` is the table of feature `f`; by default each has its own. `weights [N]`
    scale the rows. An index of -1 is padding, and with `out_of_range="ignore"` so is any other
    outside its table. Errors call the features by their `feature_names`.

    With `reduce` "sum" or "mean", or a list of those by feature, the result is `[B, the features'
    widths side by side]`. A mean divides by the count. With "none" it is `[N, D]`, and 0 for
    padding. It has the `dtype` that the tables and weights promote to, unless another is asked for.

    >>> users, items = array([[1.0], [2.0]]), array([[10.0, 20.0], [30.0, 40.0]])
    >>> lookup([users, items], array([1, 0, 0, 1]), array([0, 1, 2, 4, 4])).tolist()
    [[2.0, 40.0, 60.0], [1.0, 0.0, 0.0]]
    """
    given = checked_lookup(
        xp,
        "lookup",
        tables,
        indices,
        offsets,
        weights,
        features=features,
        reduce=reduce,
        out_of_range=out_of_range,
        feature_names=feature_names,
    )
    wanted = given.dtype if dtype is None else float_name("lookup", "dtype", dtype)
    given = given.summing_in(xp, wanted)
    out = kernels.lookup(xp, *given)
    return out if given.dtype == wanted else xp.cast(out, wanted)
