"""scatter, index_select, keyed select and regroup."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import ops_jax
import ops_torch
from benchmarks.data import Data
from benchmarks.workload import OURS, Race, workload


def fbgemm() -> Any:
    import fbgemm_gpu  # noqa: F401  Registers the ops.

    return torch.ops.fbgemm


@workload("scatter max, shuffled, train", torch=6, jax=3)
def scatter_max(data: Data) -> Race:
    count, values = data.segments, data.values()

    def built_in(x: Any, ids: Any) -> Any:
        out = x.new_zeros(count, x.shape[1])
        return out.scatter_reduce(0, ids[:, None].expand_as(x), x, "amax", include_self=False)

    def with_torch_scatter(x: Any, ids: Any) -> Any:
        import torch_scatter

        return torch_scatter.scatter_max(x, ids, 0, dim_size=count)[0]

    return Race(
        (values, data.shuffled_ids),
        torch={
            OURS: lambda x, ids: ops_torch.scatter(x, ids, 0, count, "max"),
            "scatter_reduce": built_in,
            "torch_scatter": with_torch_scatter,
        },
        jax={
            OURS: lambda x, ids: ops_jax.scatter(x, ids, 0, count, "max"),
            "jax.ops": lambda x, ids: jax.ops.segment_max(x, ids, count),
        },
        train=(0,),
        read=2 * values.nbytes,
        written=values.nbytes,
    )


@workload("index_select, train", torch=1.5, jax=1.3)
def index_select(data: Data) -> Race:
    table = data.normal(data.segments, data.width)
    moved = data.rows * table[0].nbytes
    return Race(
        (table, data.shuffled_ids),
        torch={
            OURS: lambda x, index: ops_torch.index_select(x, 0, index),
            "index_select": lambda x, index: torch.ops.aten.index_select(x, 0, index),
            "embedding": lambda x, index: torch.nn.functional.embedding(index, x),
        },
        jax={
            OURS: lambda x, index: ops_jax.index_select(x, 0, index),
            "x[index]": lambda x, index: x[index],
        },
        train=(0,),
        read=moved,
        written=moved,
    )


@workload("keyed select", torch=3, jax=3, sweeps=False)
def keyed_select(data: Data) -> Race:
    keys, batch, rng = 64, data.scaled(4096), data.rng()
    lengths = rng.poisson(10, keys * batch)
    total = int(lengths.sum())  # The batch is shuffled, so every row is selected.
    values = rng.integers(0, 2**31 - 1, total)

    def ours(ops: Any) -> Any:
        return lambda *args: ops.keyed_jagged_index_select_dim1(*args, batch, None, total)

    def permute(values: Any, lengths: Any, offsets: Any, indices: Any) -> Any:
        order = (
            (torch.arange(keys, device=values.device)[:, None] * batch + indices).flatten().int()
        )
        return fbgemm().permute_1D_sparse_data(order, lengths, values, None, total)[1::-1]

    def repeat_and_gather(values: Any, lengths: Any, offsets: Any, indices: Any) -> Any:
        chosen = (jnp.arange(keys)[:, None] * batch + indices).ravel()
        counts = lengths[chosen]
        shifts = offsets[chosen] - (jnp.cumsum(counts) - counts)
        rows = jnp.arange(total) + jnp.repeat(shifts, counts, total_repeat_length=total)
        return values[rows], counts

    return Race(
        (values, lengths, np.concatenate([[0], np.cumsum(lengths)]), rng.permutation(batch)),
        torch={OURS: ours(ops_torch), "FBGEMM permute_1D_sparse_data": permute},
        jax={OURS: ours(ops_jax), "repeat and gather": repeat_and_gather},
        read=values.nbytes + 2 * lengths.nbytes,
        written=values.nbytes + lengths.nbytes,
        moves_ids=True,
    )


@workload("regroup", torch=2, jax=2.5, sweeps=False)
def regroup(data: Data) -> Race:
    rng = data.rng()
    keys = [[f"f{tensor}_{i}" for i in range(40)] for tensor in range(3)]
    lengths = rng.choice([16, 32, 64, 128], (3, 40)).tolist()
    names = [key for own in keys for key in own]
    groups = rng.permutation(names).reshape(2, -1).tolist()
    embs = [data.normal(data.scaled(1024), sum(own), stream=i) for i, own in enumerate(lengths)]

    def split_and_cat(split: Any, cat: Any) -> Any:
        def run(embs: Any) -> Any:
            blocks = dict(zip(names, (b for x, own in zip(embs, lengths) for b in split(x, own))))
            return [cat([blocks[key] for key in group], 1) for group in groups]

        return run

    size = sum(x.nbytes for x in embs)
    return Race(
        (embs,),
        torch={
            OURS: lambda embs: ops_torch.regroup_keyed_tensor(embs, keys, lengths, groups),
            "split and cat": split_and_cat(lambda x, own: x.split(own, 1), torch.cat),
            "FBGEMM": lambda embs: fbgemm().regroup_keyed_tensor(embs, keys, lengths, groups),
        },
        jax={
            OURS: lambda embs: ops_jax.regroup_keyed_tensor(embs, keys, lengths, groups),
            "split and concatenate": split_and_cat(
                lambda x, own: jax.lax.split(x, own, 1), jnp.concatenate
            ),
        },
        read=size,
        written=size,
    )
