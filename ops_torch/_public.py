"""Makes an op a public function of `ops_torch`."""

import inspect
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ops_core._backend import Backend
from ops_core._prepared import Edges
from ops_core._public import presented_as
from ops_torch._arguments.kept_weights import with_current_weights
from ops_torch._arguments.pinned import pinned
from ops_torch._arguments.wrapped import call_wrapped, first_wrapped, written_among
from ops_torch._backend import TORCH
from ops_torch._fast_path.shortcuts import shortcut

_P = ParamSpec("_P")
_R = TypeVar("_R")


def public(
    op: Callable[Concatenate[Backend[torch.Tensor, torch.Tensor], _P], _R],
    module: str = "ops_torch",
) -> Callable[_P, _R]:
    fast_path, names = shortcut(op), tuple(inspect.signature(op).parameters)[1:]
    TORCH.fast_paths[op] = fast_path
    takes_kept_weights = op.__name__ in ("gather_reduce", "gather_relu_sum")

    def function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if takes_kept_weights and len(args) < 2:
            kwargs = {k: with_current_weights(x) for k, x in kwargs.items()}  # type: ignore[assignment]
        elif takes_kept_weights and isinstance(args[1], Edges):
            args = (args[0], with_current_weights(args[1]), *args[2:])  # type: ignore[assignment]
        if is_dynamo_compiling():
            args = (*map(pinned, names, args), *args[len(names) :])  # type: ignore[assignment]
            kwargs = {k: pinned(k, x) for k, x in kwargs.items()}  # type: ignore[assignment]
        elif (result := fast_path(args, kwargs)) is not None:
            return result
        if (wrapped := first_wrapped((*args, *kwargs.values()))) is not None:
            return call_wrapped(function, names, wrapped, args, kwargs)
        return op(TORCH, *args, **kwargs)

    if written_among(names):
        torch.fx.node.has_side_effect(function)
    return presented_as(op, function, module)
