"""Keyed select and regroup."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from parity._op import ANY_DTYPE, Args, Op, Peer, moved_gradient, widest_index
from parity._scenarios import Draw, Scenario
from parity._tree import NDArray

_KEYS = 3


def _with_keys(scenario: Scenario) -> Scenario:
    return replace(scenario, segments=scenario.segments * _KEYS)


def _build_select(draw: Draw, weights: bool) -> Args:
    batch = draw.segments // _KEYS
    indices = draw.picks(batch, batch + 2)
    selected = int(draw.lengths.reshape(_KEYS, batch)[:, indices].sum())
    return {
        "values": draw.jagged(*draw.trailing),
        "lengths": draw.index(draw.lengths),
        "offsets": draw.index(draw.offsets),
        "indices": draw.index(indices),
        "batch_size": batch,
        "weights": draw.jagged(dtype="float64" if draw.scenario.dtype == "float64" else "float32")
        if weights
        else None,
        "selected_lengths_sum": selected + 4 * draw.scenario.slack,
    }


def _select(
    values: NDArray,
    lengths: NDArray,
    offsets: NDArray,
    indices: NDArray,
    batch_size: int,
    weights: NDArray | None,
    selected_lengths_sum: int | None = None,
) -> list[NDArray]:
    firsts = np.arange(0, len(lengths), max(batch_size, 1))
    chosen = (firsts[:, None] + indices).ravel()
    rows = [
        row for start, end in zip(offsets[chosen], offsets[chosen + 1]) for row in range(start, end)
    ]

    def take(x: NDArray) -> NDArray:
        out = np.zeros((selected_lengths_sum or len(rows), *x.shape[1:]), x.dtype)
        out[: len(rows)] = x[np.array(rows, np.int64)]
        return out

    out_lengths = lengths[chosen].astype(widest_index(lengths, offsets, indices))
    return [take(values), out_lengths] + ([] if weights is None else [take(weights)])


def _build_regroup(draw: Draw) -> Args:
    """Key "a" is used three times and "e" never. The scenario's width sets the others'."""
    unit = min(int(np.prod(draw.trailing)), 40)
    lengths = [[2 * unit, 1, unit], [unit + 2, 4]]
    return {
        "pooled_embs": [draw.values(min(draw.rows, 5000), sum(widths)) for widths in lengths],
        "keys": [["a", "b", "e"], ["c", "d"]],
        "lengths": lengths,
        "groups": [["c", "a"], ["a", "b", "a", "d"], ["c"]],
    }


def _columns(keys: Any, lengths: Any) -> dict[str, tuple[int, int, int]]:
    return {
        key: (tensor, sum(lengths[tensor][:i]), lengths[tensor][i])
        for tensor, names in enumerate(keys)
        for i, key in enumerate(names)
    }


def _regroup(
    pooled_embs: list[Any], keys: Any, lengths: Any, groups: Any, concat: Any = np.concatenate
) -> list[Any]:
    columns = _columns(keys, lengths)
    blocks = {key: pooled_embs[t][:, at : at + width] for key, (t, at, width) in columns.items()}
    return [concat([blocks[key] for key in group], 1) for group in groups]


def _torch_regroup(**args: Any) -> Any:
    import torch

    return _regroup(**args, concat=torch.cat)


def _jax_regroup(**args: Any) -> Any:
    import jax.numpy as jnp

    return _regroup(**args, concat=jnp.concatenate)


def _build_permute(draw: Draw) -> Args:
    """The same regrouping, in shuffled rows, with a column left out before each block."""
    args = _build_regroup(draw)
    columns, rows, widths = _columns(args["keys"], args["lengths"]), [], []
    for out, group in enumerate(args["groups"]):
        end = 0
        for tensor, at, width in (columns[key] for key in group):
            rows.append([tensor, out, at, end + 1, width, draw.rng.integers(-9, 9)])
            end += 1 + width
        widths.append(end)
    return {
        "pooled_embs": args["pooled_embs"],
        "permutes": draw.index(draw.rng.permutation(np.array(rows))),
        "in_shapes": draw.index([sum(own) for own in args["lengths"]]),
        "out_shapes": draw.index(widths),
        "out_lengths": widths,
    }


def _permute(
    pooled_embs: list[NDArray], permutes: NDArray, out_lengths: list[int], **_: Any
) -> Any:
    outs = [np.zeros((len(pooled_embs[0]), width), pooled_embs[0].dtype) for width in out_lengths]
    for source, target, start, at, width, _next in permutes:
        outs[target][:, at : at + width] = pooled_embs[source][:, start : start + width]
    return outs


OPS = [
    Op(
        "keyed_jagged_index_select_dim1",
        _build_select,
        _select,
        moved_gradient(_select),
        [{"weights": True}, {"weights": False}],
        ANY_DTYPE,
        exact=True,
        capacities=["selected_lengths_sum"],
        checked=["lengths", "offsets", "indices"],
        adapt=_with_keys,
        result_offsets=lambda results: np.concatenate([[0], np.cumsum(results[1])]),
    ),
    Op(
        "permute_multi_embedding",
        _build_permute,
        _permute,
        moved_gradient(_permute),
        dtypes=ANY_DTYPE,
        exact=True,
        checked=["permutes", "in_shapes", "out_shapes"],
    ),
    Op(
        "regroup_keyed_tensor",
        _build_regroup,
        _regroup,
        moved_gradient(_regroup),
        dtypes=ANY_DTYPE,
        exact=True,
        peers=[
            Peer("torch.cat", "torch", _torch_regroup),
            Peer("jax.numpy.concatenate", "jax", _jax_regroup),
        ],
    ),
]
