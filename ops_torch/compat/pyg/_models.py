"""Swaps a model's modules for their fused forms, and says which those are."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import compress
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import Aggregation, MultiAggregation, StdAggregation

from ops_torch._devices import why_no_kernels
from ops_torch.compat._reports import NOT_ACCELERATED, NOT_CALLED, as_report, modules_of
from ops_torch.compat.pyg import _attention, _convolutions, _relational  # noqa: F401  Fill FUSED.
from ops_torch.compat.pyg._aggregation import SegmentAggregation
from ops_torch.compat.pyg._fused import FUSED, Fused, Unfused, check_module
from ops_torch.compat.pyg._pooling import FUSED_POOLS, POOLS, POOLS_WITH_TIES

_Model = TypeVar("_Model", bound=torch.nn.Module)


def _modules(op: str, model: Any) -> Iterator[tuple[str, torch.nn.Module]]:
    """A model's modules, except aggregations inside a layer or a `SegmentAggregation`."""
    owned = set()
    for name, module in modules_of(op, model):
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
    fuse(model, keeps_ties=False)
    return model


def fuse(model: torch.nn.Module, keeps_ties: bool) -> None:
    """With `keeps_ties`, each min and max has PyG's gradient where it is 0."""
    pools = POOLS_WITH_TIES if keeps_ties else POOLS
    for _, module in _modules("accelerate", model):
        if type(module) in FUSED:
            module.__class__ = FUSED[type(module)]  # type: ignore[assignment]
            if keeps_ties:
                vars(module)["keeps_ties"] = True
        for name, function in _functions(module):
            setattr(module, name, pools.get(function, function))


def fusion_report(model: torch.nn.Module) -> dict[str, str]:
    """Says which of a model's PyG layers run fused, and why the others do not.

    It tells of each module's last call outside `torch.compile`. Until the model has had one, it
    tells what the modules' settings and devices allow.

    Args:
        model: A module, after `accelerate`.

    Returns:
        For each layer and pooling, by name: "fused", or else the reason.

    >>> from torch_geometric.nn import SAGEConv
    >>> fusion_report(accelerate(SAGEConv(4, 2, aggr="median")))
    {'': 'not fused: its aggregation is not sum, mean, min or max'}
    """
    modules, report = dict(_modules("fusion_report", model)), {}
    idle = _idle(list(modules.values()))
    for name, module in modules.items():
        if isinstance(module, (MessagePassing, Aggregation)):
            report[name] = _refusal(module, model, idle)
        for attribute, function in _functions(module):
            if function in POOLS or function in FUSED_POOLS:
                reason = NOT_ACCELERATED if function in POOLS else _device_refusal(module, model)
                report[f"{name}.{attribute}".lstrip(".")] = reason
    return as_report(report)


def _idle(modules: list[Any]) -> dict[Any, str]:
    """The fused modules to report as not fused if they have never run, with the reason for each."""
    fused = [module for module in modules if isinstance(module, Fused)]
    has_run = any(module.last_refusal != NOT_CALLED for module in fused)
    idle = dict.fromkeys(fused if has_run else [], NOT_CALLED)
    for module in modules:
        if isinstance(module, MultiAggregation):
            for part in compress(module.aggrs, module.is_fused_aggr):
                idle |= dict.fromkeys(part.modules(), "MultiAggregation does not call it")
    return idle


def _device_refusal(module: Any, model: Any) -> str | None:
    """Why a module's device has no kernels. One without parameters is on the model's device."""
    devices = [x.device for x in [*module.parameters()] or model.parameters()]
    reasons = [why_no_kernels(device) for device in devices]
    return reasons[0] if reasons and all(reasons) else None


def _refusal(module: Any, model: Any, idle: dict[Any, str]) -> str | None:
    if type(module) is StdAggregation:  # It only takes the square root of its `var_aggr`.
        module = module.var_aggr
    if type(module) in FUSED:
        return NOT_ACCELERATED
    if not isinstance(module, Fused):
        known = [base.__name__ for base in type(module).__mro__ if base in FUSED]
        name = type(module).__name__
        return f"{name} is a subclass of {known[0]}" if known else f"{name} has no fused form"
    try:
        check_module(module)
    except Unfused as reason:
        return str(reason)
    if module.last_refusal == NOT_CALLED:
        return idle.get(module) or _device_refusal(module, model)
    return module.last_refusal
