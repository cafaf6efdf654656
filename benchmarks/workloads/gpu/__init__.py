"""Workloads for a GPU, far larger than its cache. Their arrays are made on the device."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.data import Data

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def normal(data: Data, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=getattr(torch, data.dtype), device=DEVICE)


def indices(values: Any) -> torch.Tensor:
    return torch.as_tensor(values, device=DEVICE).int()


def random_ids(limit: int, count: int) -> torch.Tensor:
    return torch.randint(limit, (count,), dtype=torch.int32, device=DEVICE)


def sorted_ids(data: Data) -> torch.Tensor:
    return torch.repeat_interleave(indices(data.lengths))


def csr(offsets: Any, columns: Any, values: Any, width: int) -> torch.Tensor:
    """Its products run in cuSPARSE."""
    return torch.sparse_csr_tensor(
        offsets, columns, values, (len(offsets) - 1, width), check_invariants=False
    )
