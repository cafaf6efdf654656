"""jagged_matmul and jagged_outer."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import ops_jax
import ops_torch
from benchmarks.data import Data
from benchmarks.peers import fbgemm
from benchmarks.workload import OURS, Race, workload
from parity._tree import NDArray

# A peer that makes an array with more elements than this would take minutes, and is left out.
MAX_ELEMENTS = 2**28


class Buckets:
    """Pads each segment to a power of two. Its indices are precomputed, which favours the peer."""

    def __init__(self, lengths: NDArray) -> None:
        self.offsets = np.concatenate([[0], np.cumsum(lengths)])
        sizes = 2 ** np.ceil(np.log2(lengths.clip(1))).astype(int)
        # Each bucket's segments, and the row at each of their places. Padding is past the end.
        self.segments = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
        self.rows = []
        for members in self.segments:
            places = self.offsets[members, None] + np.arange(sizes[members[0]])
            self.rows.append(
                np.where(places < self.offsets[members + 1, None], places, self.offsets[-1])
            )

    def pad(self, x: Any) -> list[Any]:
        return [x.at[rows].get(mode="fill", fill_value=0) for rows in self.rows]

    def unpad(self, padded: list[Any]) -> Any:
        places = np.argsort(np.concatenate(self.rows, None))[: self.offsets[-1]]
        return jnp.concatenate([x.reshape(-1, *x.shape[2:]) for x in padded])[places]


def _matmul_race(data: Data, lengths: NDArray, train: bool = False) -> Race:
    buckets, split, width = Buckets(lengths), lengths.tolist(), data.width
    longest = max(split)

    def loop(x: Any, offsets: Any, w: Any) -> Any:
        return torch.cat([rows @ matrix for rows, matrix in zip(x.split(split), w.unbind())])

    def with_fbgemm(x: Any, offsets: Any, w: Any) -> Any:
        return fbgemm().jagged_dense_bmm(x, offsets, w, longest)[0]

    def by_buckets(x: Any, offsets: Any, w: Any) -> Any:
        return buckets.unpad([rows @ w[i] for rows, i in zip(buckets.pad(x), buckets.segments)])

    is_light = lengths.sum() * width**2 <= MAX_ELEMENTS
    in_jax: dict[str, Any] = {OURS: ops_jax.jagged_matmul, "length buckets": by_buckets}
    if len(lengths) <= 64:
        in_jax["loop of matmul"] = lambda x, offsets, w: jnp.concatenate(
            [rows @ w[s] for s, rows in enumerate(jax.lax.split(x, split))]
        )
    # On the CPU, `ragged_dot` allocates segments × rows × columns elements.
    if not train and is_light and len(lengths) * lengths.sum() * width <= 2 * MAX_ELEMENTS:
        in_jax["ragged_dot"] = lambda x, offsets, w: jax.lax.ragged_dot(x, w, jnp.diff(offsets))
    in_torch: dict[str, Any] = {OURS: ops_torch.jagged_matmul, "loop of mm": loop}
    if is_light:
        in_torch["FBGEMM"] = with_fbgemm
    x, w = data.normal(lengths.sum(), width), data.normal(len(lengths), width, width, stream=3)
    args = x, buckets.offsets, w
    return Race(args, in_torch, in_jax, train=(0, 2) if train else (), peers_compile=False)


@workload("jagged_matmul", torch=2.5, jax=2.5, scale=1 / 32)
def matmul(data: Data) -> Race:
    return _matmul_race(data, data.lengths)


@workload("jagged_matmul, train", scale=1 / 32)
def matmul_train(data: Data) -> Race:
    return _matmul_race(data, data.lengths, train=True)


def _routed(data: Data, tokens: int) -> NDArray:
    return data.rng().multinomial(data.scaled(tokens), data.rng().dirichlet([4] * 8))


@workload("jagged_matmul, 8 experts and 16 rows", sweeps=False, width=1024)
def decoding(data: Data) -> Race:
    return _matmul_race(data, _routed(data, 16))


@workload("jagged_matmul, 8 experts against dense", torch=0.8, jax=0.8, sweeps=False, width=1024)
def experts(data: Data) -> Race:
    """The experts are all alike, so that one dense matmul gives the same result."""
    lengths, matrix = _routed(data, 4096), data.normal(data.width, data.width, stream=3)

    def contenders(ops: Any) -> dict[str, Any]:
        return {
            OURS: lambda x, offsets, w, matrix: ops.jagged_matmul(x, offsets, w),
            "one dense matmul": lambda x, offsets, w, matrix: x @ matrix,
        }

    x, offsets = data.normal(lengths.sum(), data.width), np.cumsum([0, *lengths])
    args = x, offsets, np.stack([matrix] * len(lengths)), matrix
    return Race(args, contenders(ops_torch), contenders(ops_jax))


@workload("jagged_outer", scale=1 / 32)
def outer(data: Data) -> Race:
    buckets, split = Buckets(data.lengths), data.lengths.tolist()

    def loop(x: Any, y: Any, offsets: Any) -> Any:
        return torch.stack([a.T @ b for a, b in zip(x.split(split), y.split(split))])

    def by_buckets(x: Any, y: Any, offsets: Any) -> Any:
        products = [a.mT @ b for a, b in zip(buckets.pad(x), buckets.pad(y))]
        return jnp.concatenate(products)[np.concatenate(buckets.segments).argsort()]

    in_jax: dict[str, Any] = {OURS: ops_jax.jagged_outer, "length buckets": by_buckets}
    args = data.values(), data.values(stream=3), data.offsets
    return Race(args, {OURS: ops_torch.jagged_outer, "loop of mm": loop}, in_jax)
