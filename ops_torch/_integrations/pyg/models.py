"""Swaps a model's modules for their fused forms, and says which those are."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import Aggregation

from ops_core._checks import wrong
from ops_torch._integrations.pyg import attention, convolutions, relational  # noqa: F401  Fill FUSED.
from ops_torch._integrations.pyg.aggregation import SegmentAggregation
from ops_torch._integrations.pyg.fused import FUSED, Fused, Unfused, check_layer
from ops_torch._integrations.pyg.pooling import POOLS

_Model = TypeVar("_Model", bound=torch.nn.Module)


def _modules(op: str, model: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    """All but the aggregations that belong to a layer, or that are ours already."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(wrong(op, "model", "be a torch.nn.Module", type(model).__name__))
    owned = set()
    for name, module in model.named_modules():
        if isinstance(module, SegmentAggregation):
            owned.update(module.modules())
        elif isinstance(module, MessagePassing) and module.aggr_module is not None:
            owned.update(module.aggr_module.modules())
        if module not in owned:
            yield name, module


def _functions(module: torch.nn.Module) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(module).items() if type(value) is FunctionType]


def accelerate(model: _Model) -> _Model:
    """Makes the PyG layers and global pooling in a model run fused.

    Whatever has no fused form runs PyG's own code, as `fusion_report` tells.

    Args:
        model: Any module. It is changed in place, and its parameters and `state_dict` stay as they
            are.

    Returns:
        `model`.

    >>> from torch_geometric.nn import GCNConv
    >>> layer = accelerate(GCNConv(4, 2))
    >>> layer(array([[1.0] * 4] * 3), array([[0, 1], [1, 2]])).shape
    torch.Size([3, 2])
    """
    for _, module in _modules("accelerate", model):
        if type(module) in FUSED:
            module.__class__ = FUSED[type(module)]  # type: ignore[assignment]
        for name, function in _functions(module):
            setattr(module, name, POOLS.get(function, function))
    return model


def fusion_report(model: torch.nn.Module) -> dict[str, str]:
    """Says which of a model's PyG layers run fused, and why the others do not.

    A reason that lies in the inputs is that of the last call outside `torch.compile`.

    Args:
        model: A module, after `accelerate`.

    Returns:
        For each layer and pooling, by name: "fused", or else the reason.

    >>> from torch_geometric.nn import SAGEConv
    >>> fusion_report(accelerate(SAGEConv(4, 2, aggr="median")))
    {'': 'not fused: its aggregation is not sum, mean, min or max'}
    """
    report = {}
    for name, module in _modules("fusion_report", model):
        if isinstance(module, (MessagePassing, Aggregation)):
            reason = _refusal(module)
            report[name] = "fused" if reason is None else f"not fused: {reason}"
        for own, function in _functions(module):
            if function in POOLS or function in POOLS.values():
                status = f"not fused: {_NOT_ACCELERATED}" if function in POOLS else "fused"
                report[f"{name}.{own}".lstrip(".")] = status
    return report


_NOT_ACCELERATED = "accelerate was not called on it"


def _refusal(module: Any) -> str | None:
    if type(module) in FUSED:
        return _NOT_ACCELERATED
    if not isinstance(module, Fused):
        known = [base.__name__ for base in type(module).__mro__ if base in FUSED]
        name = type(module).__name__
        return f"{name} is a subclass of {known[0]}" if known else f"{name} has no fused form"
    try:
        if isinstance(module, MessagePassing):
            check_layer(module)
    except Unfused as reason:
        return str(reason)
    return module.last_refusal
