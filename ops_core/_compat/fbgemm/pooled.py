"""Reordering the features of pooled embeddings."""

from __future__ import annotations

from ops_core import _checks as check
from ops_core._backend import Array, ArrayLike, Backend
from ops_core._compat.fbgemm.arguments import offsets_of
from ops_core._grouping import Grouping
from ops_core._primitives.reduce import count_rows, gather_rows
from ops_core._primitives.regroup import REGROUP
from ops_core._primitives.sorting import invert


def permute_pooled_embs(
    xp: Backend[ArrayLike, Array],
    pooled_embs: ArrayLike,
    offset_dim_list: ArrayLike,
    permute_list: ArrayLike,
    inv_offset_dim_list: ArrayLike,
    inv_permute_list: ArrayLike,
) -> Array:
    """Puts the column blocks that `offset_dim_list` bounds in the order `permute_list`.

    The two inverse lists follow from those, and are not read.
    """
    op = "permute_pooled_embs"
    x = check.array(xp, op, "pooled_embs", pooled_embs, rank=2)
    bounds = check.offsets(xp, op, "offset_dim_list", offset_dim_list)
    order = check.index(xp, op, "permute_list", permute_list)
    features, width = bounds.shape[0] - 1, x.shape[1]
    if not xp.holds(order.shape[0] == features):
        raise NotImplementedError(
            f"{op}: a permute_list of {order.shape[0]} entries for {features} features is not "
            "offered; regroup_keyed_tensor repeats and drops features"
        )
    name = "permute_pooled_embs: permute_list"
    places = invert(xp, order, name)
    columns = Grouping(bounds, "offsets", "permute_pooled_embs: offset_dim_list")
    widths = count_rows(xp, columns, width, features)[:, None]
    permuted = gather_rows(xp, widths, Grouping(order, "strict", name), features)[:, 0]
    ends = offsets_of(xp, op, "offset_dim_list", permuted)[:, None]
    targets = gather_rows(xp, ends, Grouping(places, "strict", name), features)
    zeros = xp.full((features, 1), 0, bounds.dtype, bounds)
    plan = xp.concat([zeros, zeros, bounds[:-1, None], targets, widths, zeros], 1)
    shapes = xp.full((1,), width, "int64", bounds)
    return xp.bind(
        REGROUP,
        permutes=plan,
        in_shapes=shapes,
        out_shapes=shapes,
        sources=[x],
        widths=(width,),
        op=op,
    )[0]
