from xla_ffi import _bindings


def check_errors() -> None:
    """Waits for the GPUs, and raises a `ValueError` for bad data that a kernel has recorded.

    The fault is then forgotten, and the device stays usable. On the CPU an op raises by itself,
    so there is nothing to do.

    >>> check_errors()
    """
    _bindings.check_cuda_errors()
