"""Handles arguments that wrap tensors: `torch.fx` proxies and DTensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ops_core._checks import python_scalar
from ops_core._ops.embedding.quantized import Quantized

_PLAIN = (torch.Tensor, torch.nn.Parameter, int, float, bool, str, type(None))


def written_among(names: Sequence[str]) -> list[str]:
    """The parameters, among a function's `names`, that it updates in place."""
    return ["tables", "state"] if "state" in names else [name for name in names if name == "out"]


def first_wrapped(values: Sequence[Any]) -> Any:
    """The first proxy or DTensor, also within lists, or None."""
    for x in values:
        if type(x) in _PLAIN:
            continue
        x = x.data if isinstance(x, Quantized) else x
        if isinstance(x, torch.fx.Proxy) or _is_distributed(x):
            return x
        # Iterating over `Edges` themselves may sort their weights, and a slice is a plain tuple.
        if isinstance(x, (list, tuple)) and (found := first_wrapped(x[:])) is not None:
            return found
    return None


def _is_distributed(x: Any) -> bool:
    # DTensor is recognised by an attribute, as importing it would add half a second to every start.
    return isinstance(x, torch.Tensor) and hasattr(x, "device_mesh")


def call_wrapped(
    function: Callable[..., Any],
    names: Sequence[str],
    wrapped: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """Calls a public function, whose parameters are `names`, with `wrapped` among the arguments."""
    if isinstance(wrapped, torch.fx.Proxy):
        plain = tree_map(python_scalar, (args, dict(kwargs)))
        return wrapped.tracer.create_proxy("call_function", function, *plain)

    from torch.distributed.tensor import DTensor, Replicate

    mesh = wrapped.device_mesh
    whole = [Replicate()] * mesh.ndim
    given = {**dict(zip(names, args)), **kwargs}
    for name in written_among(names):
        for x in tree_leaves(given.get(name)):
            if _is_distributed(x) and list(x.placements) != whole:
                op = function.__name__
                raise ValueError(f"{op}: expected {name} to be replicated; redistribute it")

    def local(x: Any) -> Any:
        return x.redistribute(mesh, whole).to_local() if _is_distributed(x) else x

    def distributed(y: torch.Tensor) -> Any:
        return DTensor.from_local(y, mesh, whole, run_check=False)

    results = function(*tree_map(local, args), **tree_map(local, dict(kwargs)))
    return tree_map_only(torch.Tensor, distributed, results)
