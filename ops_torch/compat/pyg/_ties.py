"""Gives a fused min or max the gradient of PyG's, whose initial 0 shares in a tie at 0."""

from __future__ import annotations

import torch
from torch import Tensor
from torch_geometric import typing as pyg_features

import ops_torch
from ops_core._prepared import Edges
from ops_torch import _private
from ops_torch._accelerate.sites import shared_with_zero

EXTREMES = ("min", "max")


def has_usual_ties() -> bool:
    """Whether PyG takes every min and max by `scatter_reduce`."""
    uses_torch_scatter = pyg_features.WITH_TORCH_SCATTER and torch.cuda.is_available()
    return not (uses_torch_scatter or torch.are_deterministic_algorithms_enabled())


def _may_tie(extremes: Tensor, degrees: Tensor | None = None) -> bool:
    """Whether there is a gradient, and a group with entries may have an extreme of 0."""
    if not extremes.requires_grad or extremes.numel() == 0:
        return False
    if not extremes.is_cpu or torch.compiler.is_compiling() or _private.is_traced_or_transformed():
        return True
    groups = len(extremes) if degrees is None else int(degrees.count_nonzero())
    return int(extremes.count_nonzero()) < groups * (extremes.numel() // len(extremes))


def gathered(extremes: Tensor, table: Tensor, edges: Edges, weights: Tensor | None) -> Tensor:
    """Returns the min or max that `gather_reduce` gave for these arguments, with PyG's gradient."""
    if not _may_tie(extremes, edges.by_target[1]):
        return extremes
    if weights is None:
        return shared_with_zero(extremes, ops_torch.gather_reduce(table.eq(0).float(), edges))
    scales = weights.detach().reshape(*weights.shape, *[1] * (table.ndim - weights.ndim))
    messages = table.detach().index_select(0, edges.sources.ids) * scales
    return shared_with_zero(extremes, ops_torch.segment_sum(messages.eq(0).float(), edges.targets))


def scattered(extremes: Tensor, x: Tensor, index: Tensor, dim: int) -> Tensor:
    """Returns the min or max that `scatter` gave for these arguments, with PyG's gradient."""
    if not _may_tie(extremes):
        return extremes
    zeros = ops_torch.scatter(x.eq(0).float(), index, dim, extremes.shape[dim])
    return shared_with_zero(extremes, zeros)
