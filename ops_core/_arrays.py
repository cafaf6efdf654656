"""Changes of shape and dtype between what users pass and what kernels take."""

from __future__ import annotations

from ops_core._backend import AnyBackend, Tensor


def as_matrix(x: Tensor) -> Tensor:
    """[N, ...] as [N, D]."""
    if x.ndim == 2:
        return x
    width = 1
    for extent in x.shape[1:]:
        width = width * extent
    return x.reshape(x.shape[0], width)


def with_rows_like(matrix: Tensor, like: Tensor) -> Tensor:
    """[M, D] as [M, ...], with the trailing shape of `like`."""
    return matrix if like.ndim == 2 else matrix.reshape((matrix.shape[0], *like.shape[1:]))


def widened(xp: AnyBackend, x: Tensor) -> Tensor:
    """Half types in float32, for arithmetic that should round once."""
    return xp.cast(x, "float32") if xp.dtype(x) in ("float16", "bfloat16") else x
