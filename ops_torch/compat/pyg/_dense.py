"""A fused layer's dense products, which are tall and thin, and so faster on our kernel."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch_geometric.nn.dense import Linear

from ops_torch import _private
from ops_torch._accelerate.products import is_tall, tall_linear
from ops_torch.compat.pyg._patches import replaced_code


def _gains(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if is_compiling() or not is_tall(x, weight) or _private.is_autocasting():
        return False
    tensors = [x, weight] if bias is None else [x, weight, bias]
    fit = x.shape[-1] == weight.shape[1] and all(y.is_cpu and y.dtype == x.dtype for y in tensors)
    return fit and all(map(_private.is_plain, tensors))


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return tall_linear(x, weight) if _gains(x, weight, None) else F.linear(x, weight)


def applied(module: Any, x: Tensor) -> Tensor:
    """`module(x)`, for one of a layer's `Linear`s. One that is lazy has a hook, and is called."""
    is_plain = type(module) is Linear and not _private.has_hooks(module)
    if is_plain and _gains(x, module.weight, module.bias):
        is_watched = _private.has_global_hooks() or replaced_code(module, Linear, ("forward",))
        return module(x) if is_watched else tall_linear(x, module.weight, module.bias)
    return module(x)
