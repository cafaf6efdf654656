"""Makes an op a public function of `ops_torch`."""

from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch

from ops_core._backend import Backend
from ops_core._public import public_function
from ops_torch._backend import TORCH

_P = ParamSpec("_P")
_R = TypeVar("_R")


def public(
    op: Callable[Concatenate[Backend[torch.Tensor, torch.Tensor], _P], _R],
    module: str = "ops_torch",
) -> Callable[_P, _R]:
    return public_function(op, TORCH, module)
