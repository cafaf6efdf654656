"""Bad data that is raised later than the call which met it."""

import atexit
from collections.abc import Callable
from contextlib import suppress

import jax
import numpy as np

from ops_core._checks import flag
from xla_ffi import _bindings

_has_deferred = False


def defer_errors(enabled: bool = True) -> None:
    """On the CPU, has bad data recorded and raised later, as it is on CUDA.

    A jitted function that raises loses the arrays that were donated to it. With this switch, which
    holds for the whole process, it goes on, and the faulty call's results are 0. The first fault is
    raised by `check_errors()`, or by the next op that is called from Python.

    Args:
        enabled: False goes back to raising at once.

    >>> import numpy as np, ops_jax
    >>> defer_errors()
    >>> ops_jax.index_select(np.array([1.0, 2.0]), 0, np.array([1, 7])).tolist()
    [0.0, 0.0]
    >>> ops_jax.check_errors()
    Traceback (most recent call last):
    jax.errors.JaxRuntimeError: index_select: index[1] = 7 is outside [0, 2)
    >>> defer_errors(False)
    """
    global _has_deferred
    enabled = flag("defer_errors", "enabled", enabled)
    if _has_deferred:
        _wait_for_cpu()  # Programs that are under way keep the setting that they began with.
    elif enabled:
        atexit.register(raise_deferred)
    _has_deferred |= enabled
    _bindings.defer_errors(enabled)


def check_errors() -> None:
    """Waits for running kernels, and raises for bad data that one has recorded.

    That is a `ValueError` in torch, and a `JaxRuntimeError` in JAX. The fault is then forgotten,
    and the device stays usable. Faults are recorded on GPUs, and in JAX on the CPU after
    `defer_errors()`. Otherwise an op raises by itself.

    >>> check_errors()
    """
    if _has_deferred:
        _wait_for_cpu()
        raise_deferred()
    # A GPU runs programs in order, so this waits for those that JAX has yet to hand over.
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    jax.block_until_ready([-jax.device_put(np.int32(0), device) for device in gpus])
    _raise_from(_bindings.check_cuda_errors)


def raise_deferred() -> None:
    if _has_deferred:
        _raise_from(_bindings.check_deferred_errors)


def _wait_for_cpu() -> None:
    """It runs programs in no fixed order, so each result has to be waited for."""
    for array in jax.live_arrays("cpu"):
        with suppress(jax.errors.JaxRuntimeError):  # That is raised where the array is read.
            array.block_until_ready()


def _raise_from(check: Callable[[], None]) -> None:
    try:
        check()
    except ValueError as fault:
        raise jax.errors.JaxRuntimeError(str(fault)) from None
