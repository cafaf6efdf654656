"""Allocates a primitive's results and calls its kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ops_core._primitive import Primitive
from ops_torch import _private
from xla_ffi import _bindings, _loader

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DTYPES: dict[Any, torch.dtype] = {name: dtype for dtype, name in DTYPE_NAMES.items()}
DTYPES |= {dtype: dtype for dtype in DTYPE_NAMES}

# Kernels know all 8-bit floats as "float8".
KERNEL_DTYPES = {
    dtype: code
    for code, known in enumerate(_bindings.dtype_names())
    for dtype, name in DTYPE_NAMES.items()
    if name.partition("_")[0] == known
}

_LIBRARY = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
_bindings.attach_torch(str(_LIBRARY), KERNEL_DTYPES, DTYPES, _private.empty_on_cpu)


def allocate(
    primitive: Primitive, operands: Sequence[torch.Tensor], params: Mapping[str, Any]
) -> list[torch.Tensor]:
    first = operands[0]
    on_cpu = first.is_cpu
    for x in operands:
        if not (on_cpu and x.is_cpu) and x.device != first.device:
            raise ValueError(
                f"{primitive.name}: expected all tensors to be on one device, "
                f"but got {first.device} and {x.device}"
            )
    batch_rank = first.ndim - primitive.rank
    batch = torch.broadcast_shapes(*[x.shape[:batch_rank] for x in operands]) if batch_rank else ()
    specs = primitive.results(operands, params)
    return [first.new_empty((*batch, *shape), dtype=DTYPES[dtype]) for shape, dtype in specs]


def launch(
    primitive: Primitive, operands: Sequence[torch.Tensor], params: dict[str, Any]
) -> list[torch.Tensor]:
    first = operands[0]
    batch_rank = first.ndim - primitive.rank
    if not batch_rank and first.is_cpu and not _loader.CUDA_EMULATOR:
        specs = primitive.results(operands, params)
        if results := _bindings.launch_torch(primitive.kernel, operands, specs, params):
            return results
    results = allocate(primitive, operands, params)
    inputs = list(map(torch.Tensor.contiguous, operands))
    if first.is_cuda:
        with torch.cuda.device(first.device.index):
            stream = torch.cuda.current_stream(first.device.index).cuda_stream
            _run_on_stream(primitive.kernel, batch_rank, inputs, results, params, stream)
    elif _loader.CUDA_EMULATOR:
        _run_on_stream(primitive.kernel, batch_rank, inputs, results, params, 0)
    else:
        _bindings.run_torch(primitive.kernel, batch_rank, inputs, results, params)
    return results


def _aligned(x: torch.Tensor) -> torch.Tensor:
    """CUDA kernels read rows in the widest words that divide them, which a view may not allow."""
    excess = x.data_ptr() % 16
    if excess and excess % math.gcd(16, math.prod(x.shape[-1:]) * x.itemsize):
        return x.clone()
    return x


def _run_on_stream(
    kernel: str,
    batch_rank: int,
    inputs: list[torch.Tensor],
    results: list[torch.Tensor],
    params: dict[str, Any],
    stream: int,
) -> None:
    def scratch(size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device=inputs[0].device)

    aligned = [_aligned(x) for x in inputs]
    _bindings.run_torch_cuda(kernel, batch_rank, aligned, results, params, stream, scratch)
