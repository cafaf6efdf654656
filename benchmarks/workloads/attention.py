"""jagged_attention."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import ops_jax
import ops_torch
from benchmarks.data import Data
from benchmarks.workload import OURS, Race, workload
from benchmarks.workloads.matmul import MOST_PADDED, Padding
from parity._tree import NDArray


def _attention_race(data: Data, lengths: NDArray, heads: int) -> Race:
    padding, split = Padding(lengths), lengths.tolist()

    def loop(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        sequences = zip(*(x.transpose(0, 1)[None].split(split, 2) for x in (q, k, v)))
        attended = [scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in sequences]
        return torch.cat([y[0].transpose(0, 1) for y in attended])

    def padded(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        # Padding follows each sequence, so the causal mask hides it.
        q, k, v = map(padding.pad, (q, k, v))
        return padding.unpad(jax.nn.dot_product_attention(q, k, v, is_causal=True))

    def ours(ops: Any) -> dict[str, Any]:
        return {OURS: lambda *args: ops.jagged_attention(*args, causal=True)}

    fits = padding.size * padding.longest * heads <= MOST_PADDED
    q, k, v = (data.normal(lengths.sum(), heads, data.width, stream=i) for i in range(3))
    return Race(
        (q, k, v, padding.offsets),
        torch=ours(ops_torch) | {"loop of SDPA": loop},
        jax=ours(ops_jax) | ({"padded attention": padded} if fits else {}),
        train=(0, 1, 2),
        peers_compile=False,
    )


@workload("causal attention, train", torch=1.5, jax=10, scale=1 / 128)
def attention(data: Data) -> Race:
    """128 sequences of up to 512 rows, 4 heads of 64."""
    lengths = data.lengths * 3 if data.distribution == "lognormal" else data.lengths
    return _attention_race(data, np.minimum(lengths[lengths > 0], 512), 4)


@workload("causal attention, one sequence of 16,384, train", sweeps=False)
def long_attention(data: Data) -> Race:
    """The long sequence's scores alone would take 1,074 MB. `--scale` changes its length."""
    lengths = np.minimum(Data(scale=1 / 128).lengths + 1, 512)
    lengths[len(lengths) // 2] = data.scaled(16_384)
    return dataclasses.replace(_attention_race(data, lengths, 1), memory=True)
