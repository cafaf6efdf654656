import jax
import numpy as np

from xla_ffi import _bindings


def check_errors() -> None:
    """Waits for the GPUs, and raises a `JaxRuntimeError` for bad data that a kernel has recorded.

    The fault is then forgotten, and the device stays usable. On the CPU an op raises by itself,
    so there is nothing to do.

    >>> check_errors()
    """
    # A device runs programs in order, so this waits for those that JAX has yet to hand over.
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    jax.block_until_ready([-jax.device_put(np.int32(0), device) for device in gpus])
    try:
        _bindings.check_cuda_errors()
    except ValueError as fault:
        raise jax.errors.JaxRuntimeError(str(fault)) from None
