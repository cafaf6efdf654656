"""The device that these tests run on: the emulator, or a GPU."""

import ctypes
from contextlib import contextmanager

import pytest

from parity._torch import to_tensor
from xla_ffi import _loader

EMULATED = bool(_loader.CUDA_EMULATOR)
DEVICE = "cpu" if EMULATED else "cuda"
_emulator = ctypes.CDLL(_loader.CUDA_EMULATOR) if EMULATED else None

only_emulated = pytest.mark.skipif(not EMULATED, reason="needs the emulator")
only_on_gpu = pytest.mark.skipif(EMULATED, reason="needs a GPU")


def place(x):
    return to_tensor(x, DEVICE)


def set_schedule(seed):
    """A GPU chooses its own."""
    if EMULATED:
        _emulator.emulator_set_seed(ctypes.c_ulonglong(seed))


@contextmanager
def emulated_capture():
    """As in a CUDA graph: waiting is an error, and kernels go on running after a fault."""
    _emulator.emulator_set_capturing(True)
    try:
        yield
    finally:
        _emulator.emulator_set_capturing(False)
