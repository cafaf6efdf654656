"""Batch axes and `shard_map` axes, which every primitive treats alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ops_core._primitive import Spec
from ops_jax import _sharding


def varying_alike(operands: Sequence[Any]) -> Sequence[Any]:
    """Marks every operand as varying over each `shard_map` axis that any of them varies over.

    Without this, replicated data under varying offsets would silently miss its gradient's psum.
    """
    axes = [jax.typeof(x).manual_axis_type.varying for x in operands]
    union = frozenset().union(*axes)
    return [
        x if own == union else jax.lax.pcast(x, tuple(sorted(union - own)), to="varying")
        for x, own in zip(operands, axes)
    ]


def result_types(
    avals: Sequence[Any], batch_rank: int, specs: Sequence[Spec], inner_batch_rank: int = 0
) -> list[Any]:
    """`specs` lack the first `batch_rank` axes, and begin with `inner_batch_rank` more."""
    batch = jnp.broadcast_shapes(*(aval.shape[:batch_rank] for aval in avals))
    like, sharding = avals[0], _sharding.batch_sharding(avals, batch_rank + inner_batch_rank)
    return [
        like.update(
            shape=(*batch, *spec.shape),
            dtype=jax.dtypes.canonicalize_dtype(spec.dtype),
            weak_type=False,
            sharding=sharding,
        )
        for spec in specs
    ]


def with_new_batch_axis(operands: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    return [
        x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes)
    ]


def batching_rule(bind: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    def rule(_: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any) -> Any:
        if all(axis is None for axis in axes):
            results = bind(*operands, **params)
            return results, [None] * len(results)
        results = bind(*with_new_batch_axis(operands, axes), **params)
        return results, [0] * len(results)

    return rule


def fit_tangent(tangent: Any, aval: Any) -> Any:
    """Gives a rule's tangent the type of its result."""
    tangent = jnp.broadcast_to(tangent.astype(aval.dtype), aval.shape)
    tangent = _sharding.sharded_as(tangent, aval.sharding)
    missing = aval.manual_axis_type.varying - jax.typeof(tangent).manual_axis_type.varying
    return jax.lax.pcast(tangent, tuple(sorted(missing)), to="varying") if missing else tangent


def fit_gradient(gradient: Any, aval: Any) -> Any:
    """Sums a rule's gradient over the batch axes that its operand was broadcast along."""
    axes = tuple(i for i, extent in enumerate(aval.shape) if extent == 1 != gradient.shape[i])
    return fit_tangent(gradient.sum(axes, keepdims=True) if axes else gradient, aval)
