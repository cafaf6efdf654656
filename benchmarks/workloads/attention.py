"""Workloads for `jagged_attention`: training, decoding and sliding windows."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import ops_jax
import ops_torch
from benchmarks.data import Data
from benchmarks.workload import OURS, Race, workload
from benchmarks.workloads.matmul import MAX_ELEMENTS, Buckets
from parity._tree import NDArray


def _attention_race(data: Data, lengths: NDArray, heads: int) -> Race:
    buckets, split = Buckets(lengths), lengths.tolist()

    def loop(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        sequences = zip(*(x.transpose(0, 1)[None].split(split, 2) for x in (q, k, v)))
        attended = [scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in sequences]
        return torch.cat([y[0].transpose(0, 1) for y in attended])

    def by_buckets(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        # Padding follows each sequence, so the causal mask hides it.
        padded = zip(*map(buckets.pad, (q, k, v)))
        return buckets.unpad([jax.nn.dot_product_attention(*x, is_causal=True) for x in padded])

    def ours(ops: Any) -> dict[str, Any]:
        return {OURS: lambda *args: ops.jagged_attention(*args, causal=True)}

    fits = sum(x.size * x.shape[1] for x in buckets.rows) * heads <= MAX_ELEMENTS
    q, k, v = (data.normal(lengths.sum(), heads, data.width, stream=i) for i in range(3))
    return Race(
        (q, k, v, buckets.offsets),
        torch=ours(ops_torch) | {"loop of SDPA": loop},
        jax=ours(ops_jax) | ({"length buckets": by_buckets} if fits else {}),
        train=(0, 1, 2),
        peers_compile=False,
    )


@workload("causal attention, train", torch=1.5, jax=1.5, scale=1 / 128)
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


def _decoding(segments: int, keys: int, heads: int, kv_heads: int, data: Data) -> Race:
    """Each side gets the cache in the layout that suits it."""
    keys, width = data.scaled(keys), data.width
    q = data.normal(segments, heads, width)
    k, v = (data.normal(segments * keys, kv_heads, width, stream=i) for i in (1, 2))
    by_head = (x.reshape(segments, keys, kv_heads, width).swapaxes(1, 2).copy() for x in (k, v))
    offsets = np.arange(segments + 1)

    def ours(q: Any, k: Any, v: Any, offsets: Any, kv_offsets: Any, *_: Any) -> Any:
        return ops_torch.jagged_attention(q, k, v, offsets, kv_offsets=kv_offsets)

    def sdpa(q: Any, *rest: Any) -> Any:
        # The heads that share keys go in as queries, so that the cache is read once.
        grouped = q.view(segments, kv_heads, -1, width)
        return scaled_dot_product_attention(grouped, rest[-2], rest[-1]).reshape(q.shape)

    args = q, k, v, offsets, offsets * keys, *by_head
    return Race(args, {OURS: ours, "SDPA": sdpa}, peers_compile=False, read=k.nbytes + v.nbytes)


for _sizes in ((1, 4096, 8, 8), (1, 32_768, 8, 1), (1, 32_768, 32, 8), (8, 4096, 8, 8)):
    _title = "decoding, {} by {:,} keys, {} heads on {}".format(*_sizes)
    workload(_title, 1.2, sweeps=False, kind="model", width=128)(partial(_decoding, *_sizes))


@workload("attention in a window of 128, one sequence of 8,192, train", sweeps=False, kind="model")
def windowed(data: Data) -> Race:
    rows = data.scaled(64) * 128
    distances = torch.arange(128)[:, None] + 128 - torch.arange(256)
    mask = ((distances >= 0) & (distances < 128)).repeat(rows // 128, 1, 1, 1)
    mask[0, ..., :128] = False

    def ours(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        return ops_torch.jagged_attention(q, k, v, offsets, window=(127, 0))

    def by_blocks(q: Any, k: Any, v: Any, offsets: Any) -> Any:
        q, k, v = (x.unflatten(0, (-1, 128)) for x in (q, k, v))
        k, v = (torch.cat([x.roll(1, 0), x], 1) for x in (k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, mask.to(q.device))
        return out.transpose(1, 2).flatten(0, 1)

    args = *(data.normal(rows, 4, data.width, stream=i) for i in range(3)), np.array([0, rows])
    return Race(
        args, {OURS: ours, "SDPA by blocks": by_blocks}, train=(0, 1, 2), peers_compile=False
    )
