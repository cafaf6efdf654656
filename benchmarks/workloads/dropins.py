"""The stand-ins for torch_scatter and for PyG's aggregations, against the originals."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from benchmarks.data import Data
from benchmarks.workload import OURS, Race, workload


def _race_of(name: str, data: Data) -> Race:
    def call(module: str, x: Any, ids: Any) -> Any:
        result = getattr(importlib.import_module(module), name)(x, ids, 0, dim_size=data.segments)
        return result[0] if isinstance(result, tuple) else result

    modules = {OURS: "ops_torch.compat.torch_scatter", "torch_scatter": "torch_scatter"}
    contenders = {label: functools.partial(call, module) for label, module in modules.items()}
    return Race((data.values(), data.shuffled_ids), torch=contenders, train=(0,))


for _name in ("scatter_mean", "scatter_max", "scatter_softmax"):
    workload(f"compat.torch_scatter.{_name}, train")(functools.partial(_race_of, _name))


@workload("compat.pyg mean, min, max and std, train")
def pyg_statistics(data: Data) -> Race:
    @functools.cache
    def aggregation(module: str, name: str) -> Any:
        return getattr(importlib.import_module(module), name)(["mean", "min", "max", "std"])

    def call(module: str, name: str, x: Any, ids: Any) -> Any:
        return aggregation(module, name)(x, ids, dim_size=data.segments)

    contenders = {
        OURS: functools.partial(call, "ops_torch.compat.pyg", "SegmentAggregation"),
        "PyG": functools.partial(call, "torch_geometric.nn.aggr", "MultiAggregation"),
    }
    return Race((data.values(), data.shuffled_ids), torch=contenders, train=(0,))
