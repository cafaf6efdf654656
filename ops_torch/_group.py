"""Collectives over a process group.

As with torch's own differentiable collectives, gradients are those of the sum of all ranks' losses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch.compiler import is_compiling

from ops_core._checks import wrong
from ops_core._distributed.group import Group, GroupBackend
from ops_core._export import export
from ops_torch._backend import TorchBackend

_P = ParamSpec("_P")
_R = TypeVar("_R")

# Not every back end moves the other dtypes, so they travel as bytes.
_WIRE_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64, torch.uint8)


def _run(x: torch.Tensor, kind: str, group: Any) -> torch.Tensor:
    if kind != "exchange":
        out = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(out, dist.ReduceOp.SUM if kind == "sum" else dist.ReduceOp.MAX, group)
        return out
    flat = x.contiguous().flatten()
    if x.dtype not in _WIRE_DTYPES:
        flat = flat.to(torch.uint8) if x.dtype == torch.bool else flat.view(torch.uint8)
    out = torch.empty_like(flat)
    dist.all_to_all_single(out, flat, group=group)
    return (out != 0 if x.dtype == torch.bool else out.view(x.dtype)).reshape(x.shape)


class _Collective(torch.autograd.Function):
    """A sum over ranks and an exchange are both linear, and their own transposes."""

    @staticmethod
    def forward(x: torch.Tensor, kind: str, group: Any) -> torch.Tensor:
        return _run(x, kind, group)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.kind, ctx.group = inputs

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Any:
        return _run(cotangent, ctx.kind, ctx.group), None, None


class _EagerCollective(_Collective):
    """Adds the rules that `torch.compile` refuses to trace."""

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Any:
        return _EagerCollective.apply(cotangent, ctx.kind, ctx.group), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *_: Any) -> Any:
        return _EagerCollective.apply(tangent, ctx.kind, ctx.group)

    @staticmethod
    def vmap(info: Any, axes: Any, x: torch.Tensor, kind: str, group: Any) -> Any:
        return _EagerCollective.apply(x.movedim(axes[0], -1), kind, group), x.ndim - 1


class _Ranks:
    shapes_agree = False

    def __init__(self, group: Any) -> None:
        self.group, self.size = group, dist.get_world_size(group)

    def rank(self) -> int:
        return dist.get_rank(self.group)

    def sum(self, x: Any) -> Any:
        return self._apply(x, "sum")

    def max(self, x: Any) -> Any:
        return self._apply(x.detach(), "max")

    def exchange(self, x: Any) -> Any:
        return self._apply(x, "exchange")

    def _apply(self, x: torch.Tensor, kind: str) -> torch.Tensor:
        return (_Collective if is_compiling() else _EagerCollective).apply(x, kind, self.group)


class _Backend(TorchBackend):
    def group(self, op: str, value: Any) -> Group:
        if value is None and not dist.is_initialized():
            raise ValueError(f"{op}: pass group=, or call torch.distributed.init_process_group")
        if value is not None and not isinstance(value, dist.ProcessGroup):
            expected = "be a ProcessGroup that this rank belongs to"
            raise TypeError(wrong(op, "group", expected, type(value).__name__))
        return _Ranks(value)


def public(
    op: Callable[Concatenate[GroupBackend[torch.Tensor, torch.Tensor], _P], _R],
) -> Callable[_P, _R]:
    return export(op, _Backend(), "ops_torch.distributed")
