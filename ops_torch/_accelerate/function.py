"""Calls a function under dynamo, unless calls of its size have had nothing to rewrite."""

from __future__ import annotations

import functools
import inspect
import math
import types
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch

from ops_torch import _private_dynamo as dynamo
from ops_torch._accelerate import backends, frames
from ops_torch._accelerate.ids import RecentEdges
from ops_torch._accelerate.sparse import SparseProducts

# Deep enough for the tensors in a batch of PyG's, which has a store for each type of edge.
_DEPTH = 5
_WITHOUT_BATCHES = torch.nn.Module, str, int, float, type, types.ModuleType


def _tensors(x: Any, found: list[torch.Tensor], depth: int = _DEPTH) -> list[torch.Tensor]:
    """Adds the tensors that an argument holds to `found`."""
    if not isinstance(x, (tuple, list, dict)):
        slots = [getattr(x, name, None) for name in getattr(type(x), "__slots__", ())]
        x = slots if slots else getattr(x, "__dict__", {})
    for part in x.values() if isinstance(x, dict) else x:
        if isinstance(part, torch.Tensor):
            found.append(part)
        elif depth and not isinstance(part, _WITHOUT_BATCHES):
            _tensors(part, found, depth - 1)
    return found


def tensors_in(args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return _tensors((*args, *kwargs.values()), [])


def _is_sparse(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.layout in (torch.sparse_coo, torch.sparse_csr)


def _holds_sparse(f: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Whether a sparse matrix is among the names that `f` reads, or in one of its modules."""
    reached = [f, getattr(f, "__self__", None), *args]
    # `f` may be no function, or read a variable that has no value yet.
    with suppress(TypeError, ValueError):
        names = inspect.getclosurevars(f)
        reached += [*names.nonlocals.values(), *names.globals.values()]
    modules = [y for x in reached if isinstance(x, torch.nn.Module) for y in x.modules()]
    reached += [x for y in modules for x in (*vars(y).values(), *y.buffers(False))]
    return any(map(_is_sparse, _tensors(reached, [], depth=1)))


class Calls:
    """What one accelerated function or module keeps between its calls. A copy starts afresh."""

    def __init__(self, f: Callable[..., Any]) -> None:
        self.f, self._edges = f, RecentEdges()
        # Dynamo costs tens of microseconds for each graph, so calls of a size that has had nothing
        # to rewrite skip it. A size counts the arguments' elements. A stale one costs only time.
        self._largest_skipped, self._smallest_rewritten = -1, math.inf
        self._holds_sparse: bool | None = None

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return dynamo.optimized(self.f, backends.as_it_is, frames.on_frame)

    def traced(self, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Any]) -> Any:
        """Calls `f` with its graphs rewritten. Whatever dynamo cannot capture runs as written."""
        if self._holds_sparse is None:
            self._holds_sparse = _holds_sparse(self.f, args)
        # A mode slows every op, so it is there only for the programs that need it.
        is_sparse = self._holds_sparse or any(map(_is_sparse, tensors))
        with self._edges.in_use(), SparseProducts() if is_sparse else nullcontext():
            return self._compiled(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in(args, kwargs)
        size = sum([x.numel() for x in tensors])
        is_skipped = size <= self._largest_skipped and size < self._smallest_rewritten
        if is_skipped or backends.is_collecting() or not dynamo.can_start_dynamo():
            return self.f(*args, **kwargs)
        with backends.collecting() as entries:
            result = self.traced(args, kwargs, tensors)
        if any(x.is_rewritten and x.operation != backends.WHOLE_LAYER for x in entries):
            self._smallest_rewritten = min(self._smallest_rewritten, size)
        else:
            self._largest_skipped = max(self._largest_skipped, size + size // 2)
        return result
