import torch

from xla_ffi import _bindings


def check_errors() -> None:
    """Waits for the GPUs, and raises a `ValueError` for bad data that a kernel has recorded.

    The fault is then forgotten, and the device stays usable. On the CPU an op raises by itself,
    so there is nothing to do.

    >>> check_errors()
    """
    # The library waits for its own calls, but knows nothing of a graph that is being replayed.
    for device in _bindings.cuda_devices() if torch.cuda.is_initialized() else []:
        torch.cuda.current_stream(device).synchronize()
    _bindings.check_cuda_errors()
