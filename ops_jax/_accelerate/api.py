"""`accelerate` and `explain`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.extend import core

from ops_core import _checks as check
from ops_core._rewriting.report import Entry, Report
from ops_jax import _portable
from ops_jax._accelerate.rewrite import entries_left, rewrite
from ops_jax._accelerate.tracing import Call, Untraceable
from xla_ffi import _loader

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Outside `jit` each call is traced again, as `f` may read anything. That pays if the rewritten
# operations move this many elements for each equation, and for a few more that stand for the call.
_EAGER_ELEMENTS, _EAGER_EQUATIONS = 2**18, 4
_MAX_SIGNATURES = 256
_ARRAYS = jax.Array, np.ndarray
_TRACING_ERRORS = Untraceable, jax.errors.JAXTypeError, jax.errors.JAXIndexError
# `explain` reads a program as it was written. As a user context, this is part of jit's cache keys.
_IS_EXPLAINING = jax.make_user_context(False)

with jax.ensure_compile_time_eval():
    _NO_TRANSFORM = type(core.find_top_trace(()))


def accelerate(f: Callable[_P, _R]) -> Callable[_P, _R]:
    """Returns a function like `f`, whose gathers, scatters and grouped products use our kernels.

    Values and derivatives are those of `f`, up to rounding. Whatever is not surely the same, or
    would not gain, runs as written. It goes inside or outside `jit`, `grad` and `vmap`.

    Args:
        f: Any callable, of any arguments. As under `jit`, its Python code runs on traced arrays.
            If that fails, it is called again as it is.

    Returns:
        A function with the arguments and results of `f`.

    >>> import jax
    >>> def layer(x, senders, receivers):
    ...     return jax.ops.segment_sum(x[senders], receivers, len(x))
    >>> jax.jit(accelerate(layer))(array([1.0, 2.0]), array([0, 1]), array([1, 1])).tolist()
    [0.0, 3.0]
    """
    check.function("accelerate", "f", f)
    # Whether eager calls gain, by their arguments' shapes. A stale answer costs only time.
    gains: dict[Hashable, bool] = {}

    @functools.wraps(f, updated=())
    def accelerated(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        signature = None if _is_staged() else _signature(args, kwargs)
        if gains.get(signature) is False or _why_untouched():
            return f(*args, **kwargs)
        try:
            call = Call(f, args, kwargs)
            if signature not in gains:
                call.check_leaks()
        except Exception:
            # It may need concrete values. If it is wrong in itself, it raises again below.
            call = None
        faster = call and _rewritten(call.jaxpr, is_eager=signature is not None)
        if signature is not None:
            if len(gains) >= _MAX_SIGNATURES:
                gains.clear()
            gains[signature] = faster is not None
        if call is None:
            return f(*args, **kwargs)
        return call.finish(core.jaxpr_as_fun(faster or call.jaxpr)())

    return accelerated


def _rewritten(jaxpr: Any, is_eager: bool) -> Any:
    """The rewritten jaxpr, or None if there is none that pays."""
    result = rewrite(jaxpr, is_eager)
    cost = _EAGER_ELEMENTS * (_EAGER_EQUATIONS + len(jaxpr.eqns)) if is_eager else 0
    return result.jaxpr if result.elements >= cost else None


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says what `accelerate` makes of `f(*args, **kwargs)` under `jit`, without running it.

    Args:
        f: The function, accelerated or not.
        args, kwargs: Its arguments.

    Returns:
        A report that prints as a table. It is a sequence with an entry for each gather, scatter and
        grouped product: its `source` line, the `operation`, whether it `is_rewritten`, and as
        `outcome` what it became or why it was left.

    >>> (entry,) = explain(lambda x, ids: x[ids], array([[1.0], [2.0]]), array([0, 1, 1]))
    >>> entry.is_rewritten, entry.outcome
    (False, 'its rows are too narrow to gain')
    """
    check.function("explain", "f", f)
    try:
        with _IS_EXPLAINING(True):
            call = Call(f, args, kwargs)
        call.check_leaks()
    except _TRACING_ERRORS as error:
        outcome = f"it cannot be traced: {str(error).splitlines()[0]}"
        return Report((Entry(getattr(f, "__name__", "f"), "the whole call", False, outcome),))
    if reason := _why_untouched():
        return Report(entries_left(call.jaxpr.jaxpr, reason))
    return Report(rewrite(call.jaxpr).entries)


def _is_staged() -> bool:
    """Whether operations are being recorded, as under `jit`, rather than run one by one."""
    if type(core.find_top_trace(())) is _NO_TRANSFORM:
        return False
    return isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)


def _signature(args: Any, kwargs: Any) -> Hashable:
    try:
        leaves = jax.tree_util.tree_leaves((args, kwargs))
    except (TypeError, ValueError):  # A dict's keys cannot be sorted.
        return ()
    return tuple([x.shape if isinstance(x, _ARRAYS) else None for x in leaves])


def _why_untouched() -> str | None:
    if _IS_EXPLAINING.value:
        return "it is being explained"
    config: Any = jax.config
    if config.jax_disable_jit or config.jax_debug_nans or config.jax_debug_infs:
        return "JAX is in a debugging mode"
    if _portable.SELECTED.value:
        return "the portable lowering is selected"
    device = config.jax_default_device or jax.default_backend()
    device = jax.devices(device)[0] if isinstance(device, str) else device
    return None if _has_kernels(device) else f"there are no kernels for {device.device_kind}"


@functools.cache
def _has_kernels(device: Any) -> bool:
    if device.platform == "cpu":
        return True
    if "cuda" not in device.client.platform_version.lower():
        return False
    try:
        archs = _loader.cuda_archs()
    except RuntimeError:  # The CUDA library cannot be opened.
        return False
    major, minor = map(int, device.compute_capability.split("."))
    return any(int(x.removeprefix("sm_")) <= 10 * major + minor for x in archs)
