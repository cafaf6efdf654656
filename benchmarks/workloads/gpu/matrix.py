"""Experts and attention."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

import ops_torch
from benchmarks.data import Data
from benchmarks.workload import OURS, Race, workload
from benchmarks.workloads.gpu import DEVICE, indices, normal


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


def _gated_experts(data: Data, train: bool) -> Race:
    count, each = 32, 4
    depth, width = (8 * data.scaled(size // 8) for size in (2048, 1024))
    # The peer's backward pass wants multiples of 8 rows, so 8 tokens in turn choose alike.
    choices = np.argsort(data.rng().random((data.scaled(1024), count)))[:, :each].repeat(8, 0)

    def grouped(x: Any, chosen: Any, gates: Any, up: Any, down: Any) -> Any:
        ids, order = chosen.flatten().sort()
        ends = torch.searchsorted(ids, every, right=True, out_int32=True)
        first, second = torch._grouped_mm(x[order // each], up.mT, ends).chunk(2, 1)
        rows = torch._grouped_mm(torch.nn.functional.silu(first) * second, down.mT, ends)
        return (rows[order.argsort()].view(len(x), each, -1) * gates[..., None]).sum(1)

    every = indices(np.arange(count))
    return Race(
        (
            normal(data, len(choices), depth),
            indices(choices),
            normal(data, len(choices), each),
            normal(data, count, 2 * width, depth) / 32,
            normal(data, count, depth, width) / 32,
        ),
        torch={OURS: partial(ops_torch.gated_experts, transposed=True), "grouped_mm": grouped},
        train=(0, 2, 3, 4) if train else (),
        operations=6 * choices.size * depth * width * (3 if train else 1),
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


def _modified_attention(data: Data, kind: str, train: bool) -> Race:
    """No peer gives the same results, so compare these with plain attention on the same rows."""
    race = _attention(data, 2000, 8, train)
    times = torch.arange(len(race.args[0]), device=DEVICE) * 60
    boundaries = indices(np.geomspace(1, 10**7, 128)).long()
    tables = normal(data, 8, 401).float(), normal(data, 8, 129).float()

    def hstu(q: Any, k: Any, v: Any, offsets: Any, by_position: Any, by_time: Any) -> Any:
        biases = {"position_bias": by_position, "time_bias": by_time}
        clock = {"timestamps": times, "time_boundaries": boundaries}
        return race.torch[OURS](q, k, v, offsets, activation="silu", **biases, **clock)

    if kind == "HSTU's biases":
        learned = (*race.train, 4, 5) if train else ()
        return replace(race, args=(*race.args, *tables), torch={OURS: hstu}, train=learned)
    options = {"softcap": 30} if kind == "a cap" else {"dropout": 0.1, "seed": indices(1)}
    return replace(race, torch={OURS: partial(race.torch[OURS], **options)})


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
_register("gated experts, top 4 of 32, 8,192 tokens", 0.6, _gated_experts)
for _median, _heads, _width in ((200, 8, 64), (2000, 8, 64), (2000, 4, 128)):
    _register(
        f"attention, lengths near {_median}, {_heads} heads of {_width}",
        0.9,
        partial(_attention, median=_median, heads=_heads),
        width=_width,
    )
for _kind in ("HSTU's biases", "a cap", "dropout"):
    _register(
        f"attention with {_kind}, lengths near 2000, 8 heads of 64",
        1,
        partial(_modified_attention, kind=_kind),
    )
