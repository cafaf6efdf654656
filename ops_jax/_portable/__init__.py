"""Every primitive in plain `jax.numpy`, for the platforms that have no kernel.

A function here has the operands, parameters and meaning of its kernel's signature header, without
batch axes. It cannot raise, so it clamps bad data.
"""

from ops_jax._portable import (  # noqa: F401  They fill LOWERINGS.
    attention,
    edges,
    fbgemm,
    jagged,
    matmul,
    regroup,
    rows,
    segment,
    sorting,
)
from ops_jax._portable.lowering import LOWERINGS, SELECTED, rule, unless_selected

__all__ = ["LOWERINGS", "SELECTED", "rule", "unless_selected"]
