"""Global pooling: PyG's aggregation modules, and its three functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn
from torch_geometric.nn import aggr

import ops_torch
from ops_torch._devices import why_no_kernels
from ops_torch.compat.pyg import _ties
from ops_torch.compat.pyg._fused import check_device, fuses, require


def _suits(x: Any, index: Any) -> bool:
    """Whether `scatter` can take these. Tensor subclasses such as PyG's `Index` are left to PyG."""
    if type(x) not in (Tensor, torch.nn.Parameter) or type(index) is not Tensor:
        return False
    is_dense = x.layout == torch.strided and x.ndim > 0
    return is_dense and x.is_floating_point() and index.ndim == 1 and index.dtype == torch.int64


@fuses(
    aggr.SumAggregation,
    aggr.MeanAggregation,
    aggr.MinAggregation,
    aggr.MaxAggregation,
    aggr.MulAggregation,
    aggr.VarAggregation,
    aggr.SoftmaxAggregation,
    aggr.PowerMeanAggregation,
    aggr.AttentionalAggregation,
    aggr.Set2Set,
    method="reduce",
)
def _reduce(
    self: Any,
    x: Any,
    index: Any = None,
    ptr: Any = None,
    dim_size: Any = None,
    dim: int = -2,
    reduce: str = "sum",
) -> Tensor:
    require(_suits(x, index), "it needs a dense tensor of floats, and an index of int64")
    check_device(x.device)
    ops = _ties if self.keeps_ties and reduce in _ties.EXTREMES else ops_torch
    return ops.scatter(x, index, dim, dim_size, reduce)


def _pooled(original: Callable[..., Tensor], reduce: str, x: Any, batch: Any, size: Any) -> Tensor:
    if not _suits(x, batch) or why_no_kernels(x.device):
        return original(x, batch, size)
    return ops_torch.scatter(x, batch, max(x.ndim - 2, 0), size, reduce)


def _global_add_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    return _pooled(nn.global_add_pool, "sum", x, batch, size)


def _global_mean_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    return _pooled(nn.global_mean_pool, "mean", x, batch, size)


def _global_max_pool(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    return _pooled(nn.global_max_pool, "max", x, batch, size)


def _global_max_pool_with_ties(x: Tensor, batch: Tensor | None, size: int | None = None) -> Tensor:
    if (
        batch is None
        or not (_suits(x, batch) and _ties.has_usual_ties())
        or why_no_kernels(x.device)
    ):
        return nn.global_max_pool(x, batch, size)
    return _ties.scatter(x, batch, max(x.ndim - 2, 0), size, "max")


POOLS = {
    nn.global_add_pool: _global_add_pool,
    nn.global_mean_pool: _global_mean_pool,
    nn.global_max_pool: _global_max_pool,
}
POOLS_WITH_TIES = POOLS | {nn.global_max_pool: _global_max_pool_with_ties}
FUSED_POOLS = {*POOLS.values(), *POOLS_WITH_TIES.values()}
for _pool in FUSED_POOLS:
    _pool.__module__ = "ops_torch.compat.pyg"  # Pickled models name them by this path.
