"""Makes an op a public function of `ops_torch`."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ops_core._backend import Backend
from ops_core._public import presented_as
from ops_torch._backend import TORCH
from ops_torch._shortcuts import shortcut

_P = ParamSpec("_P")
_R = TypeVar("_R")


def public(
    op: Callable[Concatenate[Backend[torch.Tensor, torch.Tensor], _P], _R],
    module: str = "ops_torch",
) -> Callable[_P, _R]:
    quickly = shortcut(op)

    def function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not is_dynamo_compiling() and (result := quickly(args, kwargs)) is not None:
            return result
        return op(TORCH, *args, **kwargs)

    return presented_as(op, function, module)
