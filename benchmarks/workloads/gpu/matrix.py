"""Experts and attention."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

import ops_torch
from benchmarks.data import Data
from benchmarks.workload import OURS, Race, workload
from benchmarks.workloads.gpu import indices, normal


def _experts(data: Data, experts: int, rows: int, depth: int, width: int, train: bool) -> Race:
    """Weights are in `nn.Linear`'s layout. The peer's backward pass wants multiples of 8 rows."""
    rng = data.rng()
    lengths = 8 * rng.multinomial(data.scaled(rows // 8), rng.dirichlet([4] * experts))
    depth, width = (8 * data.scaled(size // 8) for size in (depth, width))
    x, weights = normal(data, lengths.sum(), depth), normal(data, experts, width, depth) / 32
    return Race(
        (x, weights, indices(np.cumsum([0, *lengths])), indices(lengths.cumsum())),
        torch={
            OURS: lambda x, w, offsets, _: ops_torch.jagged_matmul(x, offsets, w, transposed=True),
            "grouped_mm": lambda x, w, _, ends: torch._grouped_mm(x, w.mT, ends),
        },
        train=(0, 1) if train else (),
        operations=2 * len(x) * depth * width * (3 if train else 1),
    )


def _attention(data: Data, median: int, heads: int, train: bool) -> Race:
    """Causal, over 131,072 rows."""
    lengths = (median * data.rng().lognormal(0, 0.6, 4096)).clip(1, 8192).astype(int)
    offsets = np.unique(np.cumsum([0, *lengths]).clip(max=data.scaled(2**17)))
    lengths = np.diff(offsets)
    longest = int(lengths.max())

    def flash(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        forward = torch.ops.aten._flash_attention_forward
        return forward(q, k, v, offsets, offsets, longest, longest, 0, True, False)[0]

    return Race(
        (*(normal(data, offsets[-1], heads, data.width) for _ in "qkv"), indices(offsets)),
        torch={OURS: partial(ops_torch.jagged_attention, causal=True), "FlashAttention-2": flash},
        train=(0, 1, 2) if train else (),
        operations=2.0 * int((lengths**2).sum()) * heads * data.width * (3.5 if train else 1),
    )


def _register(name: str, aim: float, make: Any, dtype: str = "bfloat16", **data: Any) -> None:
    for train in (False, True):
        title = f"gpu matrix: {name}{', train' * train}"
        workload(title, aim, kind="gpu", dtype=dtype, **data)(partial(make, train=train))


_MANY = partial(_experts, experts=64, depth=2048, width=768)
_register("64 experts of 768 by 2048, 65,536 rows", 0.6, partial(_MANY, rows=65_536))
_register("the same, 512 rows", 0.6, partial(_MANY, rows=512))
_register("the same, 16,384 rows, float32", 1, partial(_MANY, rows=16_384), "float32")
_register(
    "8 experts of 4096 by 4096, 32,768 rows",
    0.6,
    partial(_experts, experts=8, rows=32_768, depth=4096, width=4096),
)
for _median, _heads, _width in ((200, 8, 64), (2000, 8, 64), (2000, 4, 128)):
    _register(
        f"attention, lengths near {_median}, {_heads} heads of {_width}",
        0.9,
        partial(_attention, median=_median, heads=_heads),
        width=_width,
    )
