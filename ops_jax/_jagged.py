"""`Jagged` in JAX."""

from __future__ import annotations

import sys
from typing import Any

import jax
import numpy as np

from ops_core._host import NDArray
from ops_core._jagged import JaggedBase
from ops_jax._backend import JAX, narrowed


class Jagged(JaggedBase[jax.Array]):
    """Segments of different lengths, as one object.

    It is an immutable pytree of its two arrays, so it passes through `jit`, `vmap`, `grad`,
    `torch.compile` and a DataLoader. Its methods call the ops of the same names, and take their
    keywords. Arithmetic works with scalars, and with a `Jagged` of the same offsets. `len` counts
    segments, and `x[i]` is one.

    Args:
        values: `[N, ...]`, the rows of all segments, end to end.
        offsets: `[S + 1]`. Segment `s` is `values[offsets[s]:offsets[s + 1]]`.

    >>> x = Jagged.from_lists([[1.0, 2.0], [], [3.0, 4.0, 5.0]])
    >>> x
    Jagged([[1., 2.], [], [3., 4., 5.]], dtype=float32, capacity=5)
    >>> x.mean().tolist()
    [1.5, 0.0, 4.0]
    >>> (10 * x.mask(x > 1.5)).to_lists()
    [[20.0], [], [30.0, 40.0, 50.0]]
    """

    __module__ = "ops_jax"
    _ops, _xp, _array_type = sys.modules["ops_jax"], JAX, jax.Array

    @staticmethod
    def _from_host(array: NDArray, dtype: Any = None) -> Any:
        return jax.device_put(
            narrowed("Jagged", "values", array if dtype is None else array.astype(dtype))
        )

    @staticmethod
    def _to_host(array: Any) -> NDArray:
        return np.asarray(array)

    @staticmethod
    def _is_readable(array: Any) -> bool:
        return isinstance(array, (jax.Array, np.ndarray)) and not isinstance(array, jax.core.Tracer)

    @staticmethod
    def _is_on_cpu(array: Any) -> bool:
        return isinstance(array, np.ndarray) or all(x.platform == "cpu" for x in array.devices())


jax.tree_util.register_dataclass(Jagged, ["values", "offsets"], [])
jax.export.register_pytree_node_serialization(
    Jagged,
    serialized_name="jagged_ops.Jagged",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)
