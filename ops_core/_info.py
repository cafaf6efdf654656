from importlib.metadata import version
from typing import Any

from xla_ffi import _loader


def build_info() -> dict[str, Any]:
    """Says how this installation was built.

    The keys are `version`, `cpu_isa` (the instruction set in use) and `cuda_archs` (the GPU
    architectures that it has kernels for, empty without CUDA).
    """
    return {
        "version": version("jagged-ops"),
        "cpu_isa": _loader.current_isa(),
        "cuda_archs": _loader.cuda_archs(),
    }
