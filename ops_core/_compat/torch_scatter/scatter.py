"""Reductions by an index in any order."""

from __future__ import annotations

from typing import Any

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Tensor
from ops_core._compat.torch_scatter.layout import by_index
from ops_core._compat.torch_scatter.reduction import checked_src, reduced


def _scatter(
    xp: AnyBackend, op: str, src: Any, index: Any, dim: Any, out: Any, dim_size: Any, reduce: str
) -> tuple[Tensor, Tensor]:
    x = checked_src(xp, op, src, reduce)
    if out is not None and xp.is_weak(x):
        x = check.mixable(xp, op, "src and out", [x, check.array(xp, op, "out", out)])[0][0]
    return reduced(by_index(xp, op, x, index, dim, out, dim_size), x, out, reduce, floors=True)


def scatter(
    xp: Backend[ArrayLike, Array],
    src: ArrayLike,
    index: ArrayLike,
    dim: int = -1,
    out: ArrayLike | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Array:
    """Reduces `src` along `dim` into the groups that `index` names.

    `index` broadcasts over `src`: a 1-D one lies along `dim`, and any other lines up with the first
    axes. `reduce` is "sum" (or "add"), "mul", "mean", "min" or "max". An empty group gives 0, or 1
    for "mul". What `out` holds takes part in the reduction, and its shape replaces `dim_size`.
    torch updates it in place, and JAX returns a new array.

    >>> scatter(array([[1, 2], [3, 4]]), array([[0, 0], [1, 0]]), reduce="max").tolist()
    [[2, 0], [4, 3]]
    """
    name = check.choice("scatter", "reduce", reduce, ("sum", "add", "mul", "mean", "min", "max"))
    name = "sum" if name == "add" else name
    return _scatter(xp, "scatter", src, index, dim, out, dim_size, name)[0]


def scatter_sum(
    xp: Backend[ArrayLike, Array],
    src: ArrayLike,
    index: ArrayLike,
    dim: int = -1,
    out: ArrayLike | None = None,
    dim_size: int | None = None,
) -> Array:
    """`scatter` with a sum."""
    return _scatter(xp, "scatter_sum", src, index, dim, out, dim_size, "sum")[0]


def scatter_add(
    xp: Backend[ArrayLike, Array],
    src: ArrayLike,
    index: ArrayLike,
    dim: int = -1,
    out: ArrayLike | None = None,
    dim_size: int | None = None,
) -> Array:
    """Another name for `scatter_sum`."""
    return _scatter(xp, "scatter_add", src, index, dim, out, dim_size, "sum")[0]


def scatter_mul(
    xp: Backend[ArrayLike, Array],
    src: ArrayLike,
    index: ArrayLike,
    dim: int = -1,
    out: ArrayLike | None = None,
    dim_size: int | None = None,
) -> Array:
    """`scatter` with a product."""
    return _scatter(xp, "scatter_mul", src, index, dim, out, dim_size, "mul")[0]


def scatter_mean(
    xp: Backend[ArrayLike, Array],
    src: ArrayLike,
    index: ArrayLike,
    dim: int = -1,
    out: ArrayLike | None = None,
    dim_size: int | None = None,
) -> Array:
    """`scatter` with a mean, which for integers rounds down."""
    return _scatter(xp, "scatter_mean", src, index, dim, out, dim_size, "mean")[0]


def scatter_min(
    xp: Backend[ArrayLike, Array],
    src: ArrayLike,
    index: ArrayLike,
    dim: int = -1,
    out: ArrayLike | None = None,
    dim_size: int | None = None,
) -> tuple[Array, Array]:
    """Each group's smallest value, and its first position, which alone gets the gradient.

    The position is `src.shape[dim]` where the group is empty or does not beat `out`. NaN wins.
    """
    return _scatter(xp, "scatter_min", src, index, dim, out, dim_size, "min")


def scatter_max(
    xp: Backend[ArrayLike, Array],
    src: ArrayLike,
    index: ArrayLike,
    dim: int = -1,
    out: ArrayLike | None = None,
    dim_size: int | None = None,
) -> tuple[Array, Array]:
    """Each group's largest value, and its first position, which alone gets the gradient.

    The position is `src.shape[dim]` where the group is empty or does not beat `out`. NaN wins.
    """
    return _scatter(xp, "scatter_max", src, index, dim, out, dim_size, "max")
