"""`jax.lax.ragged_dot`, on `jagged_matmul`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ops_core import _checks as check
from ops_core._ops.jagged.offsets import lengths_to_offsets
from ops_core._ops.matmul import check_extent, factors, multiply
from ops_jax._backend import JAX, ArrayLike


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> jax.Array:
    """As `jax.lax.ragged_dot`: `lhs [m, k]` by `rhs [g, k, n]`, in groups of `group_sizes` rows.

    Rows past the last group give 0. Sizes that are negative, or add up to more than `m`, are bad
    data. Floats are always multiplied in full `precision`. Other dtypes go to JAX's own function.
    """
    op = "ragged_dot"
    x, weights = check.array(JAX, op, "lhs", lhs, rank=2), check.array(JAX, op, "rhs", rhs, rank=3)
    sizes = check.index(JAX, op, "group_sizes", group_sizes)
    check.length(JAX, op, "group_sizes", sizes, weights.shape[0], "one for each matrix of rhs")
    check_extent(JAX, op, "rhs", weights, 1, x.shape[1], "one for each column of lhs")
    wanted = jax.dtypes.canonicalize_dtype(
        x.dtype if preferred_element_type is None else preferred_element_type
    )
    if not {x.dtype.name, weights.dtype.name, wanted.name} <= set(check.FLOATS):
        return jax.lax.ragged_dot(x, weights, sizes, precision, preferred_element_type)
    (x,) = factors(JAX, [x], [weights])
    wanted = x.dtype if preferred_element_type is None else wanted
    x = x.astype(check.common_dtype(op, "lhs", [x.dtype.name, wanted.name]))
    offsets, name = lengths_to_offsets(JAX, sizes), "ragged_dot: the offsets of group_sizes"
    return jnp.astype(multiply(JAX, x, offsets, weights, name), wanted)
