"""Working along any axis where it lies. The axes before it become a kernel's batch axes."""

from __future__ import annotations

from collections.abc import Sequence

from ops_core._arrays import as_matrix
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._grouping import Grouping

# Kernels take a dozen axes, and `vmap` and sharding need some of them.
_MOST_BATCH_AXES = 3


def product(extents: Sequence[Size]) -> Size:
    total = 1
    for extent in extents:
        total = total * extent
    return total


def batch_before(xp: AnyBackend, shape: Sequence[Size], dim: int) -> tuple[Size, ...]:
    """The batch axes for `dim`. An empty batch has none, so that a kernel still checks indices."""
    batch = tuple(shape[:dim])
    for extent in batch:
        if xp.is_static(extent) and extent == 0:
            return ()
    # Merging axes may copy a view.
    return batch if dim <= _MOST_BATCH_AXES else (product(batch),)


def as_matrices(xp: AnyBackend, x: Tensor, dim: int) -> Tensor:
    """`x` as `[*batch, N, D]`, where `N` is its extent along `dim`."""
    if dim == 0:
        return as_matrix(x)
    batch = batch_before(xp, x.shape, dim)
    if len(batch) == dim == x.ndim - 2:
        return x
    return x.reshape((*batch, x.shape[dim], product(x.shape[dim + 1 :]) if batch else 0))


def with_axes_like(matrices: Tensor, like: Tensor, dim: int) -> Tensor:
    """The inverse of `as_matrices(like)`, for any number of rows."""
    if matrices.ndim == like.ndim == dim + 2:
        return matrices
    return matrices.reshape((*like.shape[:dim], matrices.shape[-2], *like.shape[dim + 1 :]))


def shared(grouping: Grouping, matrices: Tensor) -> Grouping:
    """`grouping`, for all of `matrices` alike."""
    if matrices.ndim == 2:
        return grouping
    batch = [1] * (matrices.ndim - 2)
    array, *prepared = [
        x.reshape((*batch, x.shape[0])) for x in (grouping.array, *grouping.prepared)
    ]
    return Grouping(array, grouping.kind, grouping.name, tuple(prepared))
