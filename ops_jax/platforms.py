"""The choice between the kernels and the lowering that runs on any platform."""

from contextlib import AbstractContextManager

from ops_core._checks import flag as _flag
from ops_jax import _portable

__all__ = ["portable_lowering"]


def portable_lowering(enabled: bool = True) -> AbstractContextManager[None]:
    """Within this context, ops are lowered to plain `jax.numpy` even where there is a kernel.

    That is what TPUs always get. It is slower, and clamps bad data instead of raising. The context
    holds for this thread, and must enclose the outermost `jit` call, `lower` or `export`. A jitted
    function is compiled once for each setting. `JAGGED_OPS_PORTABLE=1` makes it the default.

    Args:
        enabled: False goes back to the kernels, within this context.

    >>> import numpy as np, ops_jax
    >>> with portable_lowering():
    ...     ops_jax.index_select(np.array([1.0, 2.0]), 0, np.array([1, 7])).tolist()
    [2.0, 0.0]
    """
    return _portable.SELECTED(_flag("portable_lowering", "enabled", enabled))
