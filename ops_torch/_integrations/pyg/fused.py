"""What all fused modules share: each is a subclass that runs PyG's own code when it is not sure.

Modules are matched by exact type. Patching `propagate` would do nothing, as PyG generates one for
each class, and a lazy tensor for the messages loses gradients in custom autograd functions.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling
from torch_geometric.nn import MessagePassing, aggr
from torch_geometric.nn.dense import Linear

from ops_torch._integrations.pyg.aggregation import SegmentAggregation

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Unfused(Exception):
    """Raised, with the reason, before a fused form has done anything that shows."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unfused(otherwise)


class Fused:
    original: Any
    last_refusal: str | None = None

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """PyG generates `propagate` when it loads a layer, and has to do so for its own class."""
        fused, self.__class__ = self.__class__, self.original
        self._set_jittable_templates(raise_on_error)
        self.__class__ = fused

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_fused, (self.original,), self.__getstate__()

    def __prepare_scriptable__(self) -> Any:
        plain = copy.copy(self)
        plain.__class__ = self.original
        return plain


FUSED: dict[type, type[Fused]] = {}


def _new_fused(original: type) -> Any:
    return object.__new__(FUSED[original])


# Pickled models name it by this path.
_new_fused.__module__ = "ops_torch.compat.pyg"


def fuses(*originals: type, method: str = "forward") -> Callable[[_Function], _Function]:
    """Registers a function as that method of these classes. It may raise `Unfused`."""

    def register(function: _Function) -> _Function:
        for original in originals:
            members = {"original": original, method: _trying(function, getattr(original, method))}
            FUSED[original] = type(original.__name__, (Fused, original), members)
        return function

    return register


def _trying(function: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            if isinstance(self, MessagePassing):
                check_layer(self)
            result = function(self, *args, **kwargs)
        except Unfused as reason:
            if not is_compiling():
                self.last_refusal = str(reason)
        else:
            if not is_compiling() and self.last_refusal is not None:
                self.last_refusal = None
            return result
        return fallback(self, *args, **kwargs)

    # torch.compile counts recompilations by code object, so each class gets its own.
    method.__code__ = method.__code__.replace(co_qualname=fallback.__qualname__)
    return functools.wraps(fallback)(method)


_STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_STEP_HOOKS = tuple(f"_{step}_forward_{kind}" for step in _STEPS for kind in ("hooks", "pre_hooks"))
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MinAggregation: "min",
    aggr.MaxAggregation: "max",
}


def check_layer(layer: Any) -> None:
    require(not layer.explain, "it is being explained")
    require(layer.decomposed_layers == 1, "it has decomposed_layers")
    for name in _STEP_HOOKS:
        require(not getattr(layer, name), "it has a hook on a step of its message passing")
    own = layer.__dict__
    for name in (*_STEPS[1:], "update", "edge_updater"):
        require(name not in own, "one of its methods was replaced")
    if "propagate" in own:  # Explaining leaves PyG's own behind.
        method = getattr(own["propagate"], "__func__", None)
        require(method is getattr(layer.original, "_jinja_propagate", 0), "propagate was replaced")
    # PyG's two forms of `propagate` disagree on which of two features is then the source's.
    is_generated = layer.original.propagate is not MessagePassing.propagate
    require(layer.flow == "source_to_target" or is_generated, "PyG did not generate its propagate")
    reductions_of(layer)


def has_hooks(module: Any) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def reductions_of(layer: Any) -> list[str]:
    """What the layer's aggregation takes of the messages. Several go to its `combine`."""
    module, names = layer.aggr_module, []
    require(module is not None, "it has no aggregation")
    for own in (
        module.aggrs if type(module) in (aggr.MultiAggregation, SegmentAggregation) else [module]
    ):
        name = _REDUCTIONS.get(own.original if isinstance(own, Fused) else type(own), "")
        require(name, "its aggregation is not sum, mean, min or max")
        require(not (has_hooks(own) or has_hooks(module)), "its aggregation has a hook")
        names.append(name)
    return names


def projection_of(linear: Any, edge_attr: Any, count: int) -> torch.Tensor:
    """[K, D]: the matrix of a layer's `Linear` on its `count` edges, which is never called."""
    require(type(linear) is Linear, "its map of the edge features was replaced")
    require(not has_hooks(linear), "its map of the edge features is lazy or has a hook")
    check_rows(edge_attr, "edge_attr")
    require(edge_attr.shape == (count, linear.weight.shape[1]), "edge_attr has another shape")
    return linear.weight.T


def check_rows(x: Any, name: str, most_axes: int = 2) -> None:
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
    require(is_dense and x.is_floating_point(), f"{name} is not a dense tensor of floats")
    require(2 <= x.ndim <= most_axes, f"{name} has too few or too many axes")
    require(x.device.type in ("cpu", "cuda"), f"{name} is on a device without kernels")


def pair_of(x: Any, most_axes: int = 2) -> tuple[Any, Any]:
    """The node features at each end of `edge_index`. The second may be None."""
    first, second = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x)
    check_rows(first, "x", most_axes)
    if second is not None and second is not first:
        check_rows(second, "x", most_axes)
    return first, second
