"""Eager torch on 100 rows, against a custom op that only hands back a copy of the answer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import ops_torch as ops
from benchmarks.data import Data
from benchmarks.workload import OURS, Contenders, Race, workload


@functools.cache
def _order(device: torch.device) -> torch.Tensor:
    return torch.arange(10, device=device).flip(0)


# Each takes rows, and offsets or ids.
_CALLS: dict[str, tuple[str, Callable[[Any, Any], Any]]] = {
    "segment_sum": ("offsets", lambda x, offsets: ops.segment_sum(x, offsets=offsets)),
    "scatter max": ("ids", lambda x, ids: ops.scatter(x, ids, 0, 10, "max")),
    "index_select": ("ids", lambda x, ids: ops.index_select(x, 0, ids)),
    "segment_softmax": ("offsets", lambda x, offsets: ops.segment_softmax(x, offsets=offsets)),
    "gather_reduce": ("ids", lambda x, ids: ops.gather_reduce(x, ids, ids, 10)),
    "jagged_to_padded": ("offsets", lambda x, offsets: ops.jagged_to_padded(x, offsets, 10)),
    "jagged_select": (
        "offsets",
        lambda x, at: ops.jagged_select(x, at, _order(x.device), capacity=100)[0],
    ),
}


@torch.library.custom_op("jagged_ops_benchmarks::empty", mutates_args=())
def _empty_op(x: torch.Tensor, keys: torch.Tensor, answer: torch.Tensor) -> torch.Tensor:
    return answer.clone()


def _race_of(name: str, data: Data) -> Race:
    kind, call = _CALLS[name]
    values = data.normal(100, data.width)
    keys = np.arange(0, 101, 10) if kind == "offsets" else data.rng().integers(0, 10, 100)
    answer = call(torch.from_numpy(values), torch.from_numpy(keys)).numpy()
    contenders: Contenders = {
        OURS: lambda x, keys, _: call(x, keys),
        "an empty custom_op": _empty_op,
    }
    return Race((values, keys, answer), torch=contenders)


for _name in _CALLS:
    workload(f"small call: {_name}", sweeps=False)(functools.partial(_race_of, _name))
