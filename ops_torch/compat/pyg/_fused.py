"""The machinery of fused modules.

Each is a subclass that falls back to PyG's code when in doubt.

Modules are matched by exact type. Two alternatives do not work: patching `propagate` has no effect,
as PyG generates one for each class, and a lazy tensor for the messages loses gradients in custom
autograd functions.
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

from ops_core._rewriting.report import Entry
from ops_torch._accelerate import backends
from ops_torch._devices import why_no_kernels
from ops_torch._private import has_hooks
from ops_torch.compat._reports import NOT_CALLED
from ops_torch.compat.pyg._aggregation import SegmentAggregation
from ops_torch.compat.pyg._patches import AGGREGATION_METHODS, LAYER_METHODS, replaced_code
from ops_torch.compat.pyg._ties import EXTREMES, has_usual_ties

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Unfused(Exception):
    """Has a call fall back to PyG's code, for the reason given. Raise it before any side effect."""


def require(condition: Any, otherwise: str) -> None:
    if not condition:
        raise Unfused(otherwise)


class Fused:
    original: Any
    fused_method: str
    last_refusal: str | None = NOT_CALLED
    # Whether a min or max must have PyG's gradient where it is 0.
    keeps_ties = False

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """PyG generates `propagate` when it loads a layer, and needs the original class for it."""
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
            members = {"original": original, "fused_method": method}
            members[method] = _with_fallback(function, original, method)
            FUSED[original] = type(original.__name__, (Fused, original), members)
        return function

    return register


def _with_fallback(function: Callable[..., Any], original: type, name: str) -> Callable[..., Any]:
    def attempt(self: Any, args: Any, kwargs: Any) -> Any:
        try:
            check_module(self)
            result = function(self, *args, **kwargs)
        except Unfused as reason:
            if not is_compiling():
                self.last_refusal = str(reason)
            return NotImplemented
        if not is_compiling() and self.last_refusal is not None:
            self.last_refusal = None
        return result

    # Under `ops_torch.accelerate` it stays out of dynamo, where it could keep nothing of a graph.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attempt_untraced(self: Any, args: Any, kwargs: Any) -> Any:
        if (result := attempt(self, args, kwargs)) is not NotImplemented:
            backends.note(Entry(original.__name__, backends.WHOLE_LAYER, True, "its fused form"))
        return result

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = (attempt_untraced if backends.is_collecting() else attempt)(self, args, kwargs)
        if result is NotImplemented:
            return getattr(original, name)(self, *args, **kwargs)
        return result

    # torch.compile counts recompilations by code object, so each class gets its own.
    method.__code__ = method.__code__.replace(co_qualname=f"{original.__name__}.{name}")
    return functools.wraps(getattr(original, name))(method)


_STEPS = ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
_STEP_HOOKS = tuple(f"_{step}_forward_{kind}" for step in _STEPS for kind in ("hooks", "pre_hooks"))
_REDUCTIONS = {
    aggr.SumAggregation: "sum",
    aggr.MeanAggregation: "mean",
    aggr.MinAggregation: "min",
    aggr.MaxAggregation: "max",
}


def _original_of(module: Any) -> type:
    return module.original if isinstance(module, Fused) else type(module)


def _check_stock(module: Any, methods: tuple[str, ...]) -> None:
    original = _original_of(module)
    if (name := replaced_code(module, original, methods)) is not None:
        raise Unfused(f"{original.__name__}'s {name} was replaced")


def check_device(device: torch.device) -> None:
    if (reason := why_no_kernels(device)) is not None:
        raise Unfused(reason)


def check_module(module: Any) -> None:
    """Raises the reasons against fusing that do not depend on a call's arguments."""
    if isinstance(module, MessagePassing):
        _check_layer(module)
        reductions = reductions_of(module)
    else:
        _check_stock(module, ("reduce",))
        reductions = [_REDUCTIONS.get(module.original, "")]
    if module.keeps_ties and any(name in EXTREMES for name in reductions):
        require(has_usual_ties(), "PyG may break the ties of its min or max in another way")


def _check_layer(layer: Any) -> None:
    require(not layer.explain, "it is being explained")
    require(layer.decomposed_layers == 1, "it has decomposed_layers")
    for name in _STEP_HOOKS:
        require(not getattr(layer, name), "it has a hook on a step of its message passing")
    _check_stock(layer, LAYER_METHODS)
    # With the reversed flow, PyG's generated and generic `propagate` disagree on which of a pair of
    # features belongs to the sources.
    is_generated = layer.original.propagate is not MessagePassing.propagate
    require(layer.flow == "source_to_target" or is_generated, "PyG did not generate its propagate")
    require(layer.aggr_module is not None, "it has no aggregation")
    for part in _aggregations_of(layer):
        require(not has_hooks(part), "its aggregation has a hook")
        _check_stock(part, AGGREGATION_METHODS)


_MULTIPLE = (aggr.MultiAggregation, SegmentAggregation)


def _aggregations_of(layer: Any) -> list[Any]:
    """The modules that PyG's code may call to reduce the messages."""
    module = layer.aggr_module
    return [module, module.fused_aggr, *module.aggrs] if type(module) in _MULTIPLE else [module]


def reductions_of(layer: Any) -> list[str]:
    """The reductions in a layer's aggregation, whose `combine` merges the results of several."""
    module = layer.aggr_module
    parts = module.aggrs if type(module) in _MULTIPLE else [module]
    names = [_REDUCTIONS.get(_original_of(part), "") for part in parts]
    require(all(names), "its aggregation is not sum, mean, min or max")
    return names


def projection_of(linear: Any, edge_attr: Any, count: int) -> torch.Tensor:
    """The matrix `[K, D]` of a layer's `Linear` on the features of its `count` edges.

    The kernel applies the matrix itself, so the module must be one that need not be called.
    """
    require(type(linear) is Linear, "its map of the edge features was replaced")
    require(not has_hooks(linear), "its map of the edge features is lazy or has a hook")
    _check_stock(linear, ("forward",))
    check_rows(edge_attr, "edge_attr")
    require(edge_attr.shape == (count, linear.weight.shape[1]), "edge_attr has another shape")
    return linear.weight.T


def check_rows(x: Any, name: str, max_axes: int = 2) -> None:
    is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
    require(is_dense and x.is_floating_point(), f"{name} is not a dense tensor of floats")
    require(2 <= x.ndim <= max_axes, f"{name} has too few or too many axes")
    check_device(x.device)


def pair_of(x: Any, max_axes: int = 2) -> tuple[Any, Any]:
    """The node features at each end of `edge_index`. The second may be None."""
    first, second = x if isinstance(x, (tuple, list)) and len(x) == 2 else (x, x)
    check_rows(first, "x", max_axes)
    if second is not None and second is not first:
        check_rows(second, "x", max_axes)
    return first, second
