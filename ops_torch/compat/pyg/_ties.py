"""Ops whose min and max have the gradient of PyG's, whose initial 0 shares in a tie at 0."""

from __future__ import annotations

import torch
from torch_geometric import typing as pyg_features

from ops_core._ops import edges
from ops_core._ops.segment import indexing
from ops_core._ops.shared.ties import tied_with_zero
from ops_torch._public import public

EXTREMES = ("min", "max")

gather_reduce = public(tied_with_zero(edges.gather_reduce), __name__)
scatter = public(tied_with_zero(indexing.scatter), __name__)


def has_usual_ties() -> bool:
    """Whether PyG takes every min and max by `scatter_reduce`."""
    uses_torch_scatter = pyg_features.WITH_TORCH_SCATTER and torch.cuda.is_available()
    return not (uses_torch_scatter or torch.are_deterministic_algorithms_enabled())
