"""Matrix products: grouped ones, and dense ones with a row for each node or edge."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, fx

from ops_core._ops.matmul import multiply
from ops_core._rewriting import costs
from ops_torch import _private_dynamo as dynamo
from ops_torch._accelerate.program import called_like, example, is_readable, name_of
from ops_torch._accelerate.recording import Recorded, Recorder
from ops_torch._backend import TORCH
from ops_torch._devices import why_no_kernels
from ops_torch.compat._grouped_mm import grouped_mm

# torch's BLAS is slow on tall, thin matrices: on an EPYC ours takes a third to a half of its time.
_MIN_ROWS, _MAX_WIDTH, _MIN_PRODUCT = 1024, 512, 2**22


def _tall_product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    rows = x.flatten(0, -2)
    offsets = torch.arange(2, device=x.device) * rows.shape[0]
    biases = None if bias is None else bias[None]
    out = multiply(TORCH, rows, offsets, matrix[None], "accelerate: offsets", bias=biases)
    return out if x.ndim == 2 else out.unflatten(0, x.shape[:-1])


def is_tall(x: Tensor, matrix: Tensor) -> bool:
    if not x.is_cpu or x.dtype != torch.float32 or x.ndim < 2 or matrix.ndim != 2:
        return False
    rows, sides = dynamo.hint(math.prod(x.shape[:-1])), list(map(dynamo.hint, matrix.shape))
    is_large = rows >= _MIN_ROWS and rows * sides[0] * sides[1] >= _MIN_PRODUCT
    return is_large and max(sides) <= _MAX_WIDTH


def dot(xp: Recorder, x: Recorded, matrix: Recorded) -> Recorded:
    if is_tall(x.fake, matrix.fake):
        return xp.call(_tall_product, x, matrix, None)
    return xp.call(torch.matmul, x, matrix)


def tall_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _tall_product(input, weight.mT, bias)


def _tall_matmul(input: Tensor, other: Tensor) -> Tensor:
    return _tall_product(input, other, None)


def _grouped(
    a: Tensor, b: Tensor, offs: Tensor, bias: None = None, out_dtype: Any = None
) -> Tensor:
    return grouped_mm(TORCH, a, b, offs=offs, out_dtype=out_dtype)


def is_grouped(node: fx.Node) -> bool:
    return name_of(node) == "_grouped_mm"


def why_left(node: fx.Node) -> str | None:
    """Why a grouped product is left."""

    def by_arguments(
        a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
    ) -> Any:
        return offs is not None and bias is None and (example(a), example(b))

    operands = called_like(node, by_arguments)
    if not operands or not all(map(is_readable, (node, *node.all_input_nodes))):
        return "there is no rule for these arguments"
    a, b = operands
    if not a.is_cpu:
        return why_no_kernels(a.device) or "on a GPU, torch's own is likely to be faster"
    is_small = dynamo.hint(a.numel() * b.shape[-1]) < costs.MIN_GROUPED_PRODUCT
    return "it is too small to gain" if is_small else None


def faster_target(node: fx.Node) -> Any:
    """A function of the node's arguments that gives its result on our kernels, or None."""
    if is_grouped(node):
        return None if why_left(node) else _grouped
    target = {"linear": tall_linear, "matmul": _tall_matmul, "mm": _tall_matmul}.get(name_of(node))
    tensors = [example(x) for x in (node, *node.all_input_nodes)]
    if not target or node.kwargs or not all(map(is_readable, tensors)):
        return None
    x, matrix, *bias = map(example, node.args)
    is_plain = all(y.dtype == torch.float32 for y in tensors) and tensors[0].is_contiguous()
    is_plain = is_plain and all(y is None or y.shape == matrix.shape[:1] for y in bias)
    return target if is_plain and is_tall(x, matrix) else None


def multiplications(graph: fx.Graph) -> int:
    """The size of all the products that would run on our kernels."""
    nodes = filter(faster_target, graph.nodes)
    return sum(dynamo.hint(example(x).numel() * example(x.args[0]).shape[-1]) for x in nodes)
