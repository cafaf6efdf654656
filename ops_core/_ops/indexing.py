"""`scatter` and `index_select`: rows to groups and back, along any axis."""

from __future__ import annotations

from ops_core import _checks as check
from ops_core._arrays import as_matrix, with_rows_like
from ops_core._backend import Array, ArrayLike, Backend, Tensor
from ops_core._grouping import Grouping
from ops_core._primitives.reduce import gather_rows, reduce_rows
from ops_core._segments import reducible

_SCATTER_KERNELS = {
    "sum": "sum",
    "add": "sum",
    "mean": "mean",
    "min": "min",
    "amin": "min",
    "max": "max",
    "amax": "max",
    "mul": "prod",
}
_SCATTER_NAMES = (*_SCATTER_KERNELS, "any")


def scatter(
    xp: Backend[ArrayLike, Array],
    src: ArrayLike,
    index: ArrayLike,
    dim: int = 0,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Array:
    """Reduces the slices of `src` along `dim` into the groups that the 1-D `index` names.

    `reduce` is "sum" (or "add"), "mean", "min" ("amin"), "max" ("amax"), "mul", or "any", which
    takes each group's last slice. An empty group gives 0, or 1 for "mul". NaN propagates, and tied
    extremes share the gradient evenly. An index outside `[0, dim_size)` is bad data. `dim_size`
    defaults to `max(index) + 1`.

    >>> scatter(array([1.0, 5.0, 2.0]), array([0, 0, 2]), dim_size=3, reduce="max").tolist()
    [5.0, 0.0, 2.0]
    """
    op = "scatter"
    reduce = check.choice(op, "reduce", reduce, _SCATTER_NAMES)
    dtypes = None if reduce == "any" else reducible(_SCATTER_KERNELS[reduce])
    given = check.rows(xp, op, "src", src, dtypes)
    ids = check.index(xp, op, "index", index)
    dim = check.axis(op, "dim", dim, given.ndim)
    data: Tensor = xp.moveaxis(given, dim, 0)
    check.length(xp, op, "index", ids, data.shape[0], "one for each slice of src")
    groups = check.id_count(xp, op, "dim_size", dim_size, ids)
    grouping = Grouping(ids, "strict", "scatter: index")
    if reduce == "any":
        numbers = xp.arange(ids.shape[0], ids.dtype, ids)[:, None]
        last = reduce_rows(xp, numbers, grouping, groups, "max", -1)[0][:, 0]
        out = gather_rows(xp, as_matrix(data), Grouping(last, "padded", grouping.name), groups)
    else:
        fill = 1 if reduce == "mul" else 0
        out = reduce_rows(xp, as_matrix(data), grouping, groups, _SCATTER_KERNELS[reduce], fill)[0]
    return xp.moveaxis(with_rows_like(out, data), 0, dim)


def index_select(xp: Backend[ArrayLike, Array], x: ArrayLike, dim: int, index: ArrayLike) -> Array:
    """Takes the slices of `x` along `dim` that the 0-D or 1-D `index` names.

    An index outside `[0, x.shape[dim])` is bad data, a negative one too.

    >>> index_select(array([[1, 2], [3, 4]]), 0, array([1, 1, 0])).tolist()
    [[3, 4], [3, 4], [1, 2]]
    """
    op = "index_select"
    table = check.array(xp, op, "x", x)
    ids = check.array(xp, op, "index", index, check.INDICES)
    if ids.ndim > 1:
        raise ValueError(check.wrong(op, "index", "be 0-D or 1-D", f"shape {tuple(ids.shape)}"))
    grouping = Grouping(ids if ids.ndim == 1 else ids.reshape(1), "strict", "index_select: index")
    dim = check.axis(op, "dim", dim, max(table.ndim, 1))
    if table.ndim == 0:
        check.length(xp, op, "index", grouping.array, 1, "as x is 0-D")
        return gather_rows(xp, table.reshape(1, 1), grouping, 1).reshape(())
    table = xp.moveaxis(table, dim, 0)
    out = gather_rows(xp, as_matrix(table), grouping, grouping.array.shape[0])
    return xp.moveaxis(with_rows_like(out, table), 0, dim)
