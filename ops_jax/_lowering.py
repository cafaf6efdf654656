"""Lowers a primitive to its XLA FFI custom call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from ops_core._primitive import Param, Primitive
from xla_ffi import _bindings, _loader  # noqa: F401  The loader picks the kernels.


def target_of(primitive: Primitive) -> str:
    return f"jagged_ops_{primitive.kernel}"


def register_targets() -> None:
    """Registers every kernel, with the older versions that exported programs may call."""
    for kernel in _bindings.cpu_kernels():
        jax.ffi.register_ffi_target(f"jagged_ops_{kernel}", _bindings.xla_cpu_handler(), "cpu")


def _attribute(value: Any) -> Any:
    if isinstance(value, str):
        return value
    return np.float64(value) if isinstance(value, float) else np.int64(value)


def _must_be_kept(ctx: Any) -> bool:
    """XLA drops a call whose results are empty, and its checks for bad data with it."""
    one_device = getattr(ctx.module_context.axis_context, "num_devices", None) == 1
    return one_device and all(0 in aval.shape for aval in ctx.avals_out)


def custom_call(primitive: Primitive) -> Callable[..., Any]:
    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        params = {k: v for k, v in params.items() if primitive.params[k] is not Param.SIZES}
        symbolic = {k: v for k, v in params.items() if jax.export.is_symbolic_dim(v)}
        attributes = {k: v for k, v in params.items() if k not in symbolic}
        attributes |= {
            "kernel": primitive.kernel,
            "batch_rank": ctx.avals_in[0].ndim - primitive.rank,
        }
        if symbolic:
            # An attribute cannot hold a symbolic size, but the shape of an empty operand can.
            attributes["symbolic"] = ",".join(symbolic)
            aval = jax.core.ShapedArray((0, *symbolic.values()), np.dtype(np.uint8))
            make = mlir.lower_fun(lambda: jnp.zeros(aval.shape, aval.dtype), multiple_results=False)
            operands += tuple(make(ctx.replace(avals_in=[], avals_out=[aval])))
            ctx = ctx.replace(avals_in=[*ctx.avals_in, aval])
        call = jax.ffi.ffi_lowering(target_of(primitive), has_side_effect=_must_be_kept(ctx))
        return call(ctx, *operands, **{k: _attribute(v) for k, v in attributes.items()})

    return lower
