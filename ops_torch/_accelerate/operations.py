"""Says which rule each of torch's other operations falls under.

A reader has the arguments of torch's function. It returns the formula of the result, or None to
have the node run as written.
"""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import fx

from ops_core._rewriting import rules, sums
from ops_core._rewriting.graph import Graph, with_rank
from ops_core._rewriting.values import Rows, Shape, Term, Value
from ops_torch._accelerate import products
from ops_torch._accelerate.program import example, is_tensor, name_of, number
from ops_torch._accelerate.recording import Recorder, shape_of

_NUMBERS = int, float, torch.SymInt, torch.SymFloat


@dataclass
class Step:
    """The node that is being read."""

    node: fx.Node
    graph: Graph
    xp: Recorder
    # What has become of a node of the program: a `Value` if it is a tensor.
    value: Callable[[Any], Any]

    @property
    def shape(self) -> Shape:
        return shape_of(example(self.node))

    def lazy(self, rows: Rows) -> Value:
        dtype = self.xp.dtype(example(self.node))
        return Value(rows.shape, dtype, lambda: self.graph.evaluate(rows), rows)

    def operand(self, x: Any) -> Value | None:
        """An operand of an elementwise op, with the rank of the result."""
        result, rank = example(self.node), len(self.shape)
        if not is_tensor(x):
            # torch multiplies a half type by the number itself, and not by its rounded value.
            if result.itemsize < 4 or not isinstance(example(x), _NUMBERS):
                return None
            given = self.value(x) if isinstance(x, fx.Node) else x
            return self.constant(self.xp.full((1,) * rank, given, result.dtype, result))
        value = self.value(x)
        if value.formula is None:
            shape = (*[1] * (rank - len(value.shape)), *value.shape)
            return Value(shape, value.dtype, lambda: with_rank(value.array, rank))
        return value if len(value.shape) == rank else None

    def constant(self, x: Any) -> Value:
        return Value(x.shape, self.xp.dtype(x), lambda: x)


def _elementwise(step: Step, *args: Any, **kwargs: Any) -> Rows | None:
    node = step.node
    tensors = [x for x in node.all_input_nodes if is_tensor(x)]
    operands = [x for x in map(step.operand, tensors) if x]

    def function(*tables: Any) -> Any:
        given = dict(zip(tensors, tables))
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: given.get(x, step.value(x)))
        return step.xp.call(node.target, *args, **kwargs)

    is_whole = len(operands) == len(tensors)
    return rules.elementwise(step.graph, function, operands, step.shape) if is_whole else None


def _layer_norm(
    step: Step,
    input: Any,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: Any = 1e-5,
) -> Rows | None:
    def function(table: Any) -> Any:
        affine = [x and step.value(x).array for x in (weight, bias)]
        return step.xp.call(torch.layer_norm, table, step.shape[-1:], *affine, eps)

    if len(normalized_shape) != 1 or not isinstance(eps, float):
        return None
    return rules.elementwise(step.graph, function, [step.value(input)], step.shape)


def _binary(rule: Callable[[Step, Value, Value], Rows | None]) -> Callable[..., Rows | None]:
    def reader(step: Step, input: Any, other: Any) -> Rows | None:
        if moved := _elementwise(step):
            return moved
        a, b = step.operand(input), step.operand(other)
        return rule(step, a, b) if a and b else None

    return reader


def _added_gathers(step: Step, a: Value, b: Value, sign: int) -> Rows | None:
    """Builds `x[s] + y[r]` or `x[s] - y[r]` in one pass, which rounds as the program does."""
    first, second = (x.formula and x.formula.only for x in (a, b))
    if not (first and second and first.is_gather and second.is_gather and a.shape == b.shape):
        return None
    step.graph.notes.append("gather_add")
    second = second if sign > 0 else second.mapped(second.shape, lambda x: -x)
    return Rows.of_array(step.graph.evaluate(Rows.of(first, second)))


def _add(step: Step, a: Value, b: Value) -> Rows | None:
    return rules.add(step.graph, a, b, step.shape) or _added_gathers(step, a, b, 1)


def _negative(step: Step, input: Any) -> Rows | None:
    sign = step.operand(-1)
    return rules.multiply(step.value(input), sign, step.shape) if sign else None


def _cat(step: Step, tensors: Sequence[Any], dim: Any = 0) -> Rows | None:
    is_last = number(dim) in (-1, len(step.shape) - 1)
    return rules.concatenate(list(map(step.value, tensors))) if is_last else None


def _reshape(step: Step, input: Any, *args: Any, **kwargs: Any) -> Rows | None:
    rows = step.value(input).formula
    return rows and rules.reshape(rows, step.shape)


def _expand(step: Step, input: Any, *args: Any, **kwargs: Any) -> Rows | None:
    x = step.operand(input)
    return x.rows.broadcast_to(step.shape) if x else None


def _getitem(step: Step, input: Any, index: Any) -> Rows | None:
    x, parts = step.value(input), list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in parts:
        at, given = parts.index(Ellipsis), sum(part is not None for part in parts) - 1
        parts[at : at + 1] = [slice(None)] * (len(x.shape) - given)
    rows = x.formula
    if not rows or not parts or parts[0] != slice(None):
        return None
    for axis, part in enumerate([part for part in parts if part is not None][1:], 1):
        part = fx.node.map_aggregate(part, number)
        if not isinstance(part, slice) and type(part) is not int:
            return None
        chosen = range(x.shape[axis])[part]
        span = range(chosen, chosen + 1) if isinstance(chosen, int) else chosen
        if span.step != 1:
            return None
        rows = rules.sliced(rows, axis, span.start, span.stop)
    return rules.reshape(rows, step.shape)


def _split(step: Step, input: Any, sizes: Any, dim: Any = 0) -> list[Rows] | None:
    x, dim = step.value(input), number(dim)
    if not x.formula or not isinstance(dim, int) or not (axis := dim % len(x.shape)):
        return None
    bounds = [0, *itertools.accumulate(int(part.shape[axis]) for part in example(step.node))]
    return [rules.sliced(x.formula, axis, *span) for span in itertools.pairwise(bounds)]


def _sum(step: Step, input: Any, dim: Any, keepdim: bool = False) -> Rows | None:
    x, dims = step.value(input), [*map(number, dim if isinstance(dim, (tuple, list)) else [dim])]
    if not x.formula or not dims or not all(isinstance(i, int) and i % len(x.shape) for i in dims):
        return None
    axes = [i % len(x.shape) for i in dims if x.shape[i] > 1]
    rows = sums.sum_within_rows(step.graph, x, axes) if axes else None
    return rules.without_kept_axes(step.graph, rows, step.shape)


def _einsum(step: Step, equation: Any, a: Any, b: Any) -> Rows | None:
    """Only dot products within rows, such as "ehd,ehd->eh"."""
    found = re.fullmatch(r"(\w+),\1->(\w+)", str(equation).replace(" ", ""))
    if not found or not found[1].startswith(found[2]) or len(set(found[1])) < len(found[1]):
        return None
    left, right, axes = step.value(a), step.value(b), range(len(found[2]), len(found[1]))
    if left.shape != right.shape or not left.is_precise or math.prod(left.shape[axes.start :]) < 2:
        return None
    rows = sums.dot_rows(step.graph, left, right, axes)
    return rules.without_kept_axes(step.graph, rows, step.shape)


def _times_matrix(step: Step, x: Value, matrix: Any, bias: Any) -> Rows | None:
    rows = sums.matmul(step.graph, x, matrix, partial(products.dot, step.xp))
    if rows is None or bias is None:
        return rows
    product, constant = step.lazy(rows), step.operand(bias)
    assert constant
    added = rules.elementwise(step.graph, operator.add, [product, constant], step.shape)
    if added := added or rules.add(step.graph, product, constant, step.shape):
        return added
    term = Term(step.shape, arrays=(constant.array,))
    return Rows.of(*rows.terms, term)


def _linear(step: Step, input: Any, weight: Any, bias: Any = None) -> Rows | None:
    if example(weight).ndim != 2 or (bias and example(bias).ndim != 1):
        return None
    return _times_matrix(step, step.value(input), step.value(weight).array.mT, bias)


def _matmul(step: Step, input: Any, other: Any) -> Rows | None:
    if example(other).ndim != 2:
        return None
    return _times_matrix(step, step.value(input), step.value(other).array, None)


_ELEMENTWISE = (
    "abs celu clamp cos elu erf exp expm1 gelu leaky_relu log log1p mish pow relu rsqrt selu "
    "sigmoid silu sin softplus sqrt square tanh"
)
_RESHAPES = "flatten reshape reshape_as squeeze unflatten unsqueeze view view_as"
# These are read only where they return their operand itself.
_IDENTITIES = ("contiguous", "double", "dropout", "float", "to", "type_as")
READERS: dict[str, Callable[..., Rows | list[Rows] | None]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys((*_RESHAPES.split(), *_IDENTITIES), _reshape),
    **dict.fromkeys(("broadcast_to", "expand", "expand_as"), _expand),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("chunk", "split"), _split),
    **dict.fromkeys(("div", "truediv"), _binary(lambda s, a, b: rules.divide(a, b, s.shape))),
    **dict.fromkeys(("matmul", "mm"), _matmul),
    "add": _binary(_add),
    "einsum": _einsum,
    "getitem": _getitem,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "mul": _binary(lambda step, a, b: rules.multiply(a, b, step.shape)),
    "neg": _negative,
    "sub": _binary(lambda step, a, b: _added_gathers(step, a, b, -1)),
    "sum": _sum,
}
# These can make a formula of operands that have none.
STARTS = ("broadcast_to", "expand", "expand_as", "linear", "matmul", "mm")


def is_pure(node: fx.Node) -> bool:
    """Whether a node has a reader, and changes nothing."""
    name = name_of(node)
    if name not in READERS or "out" in node.kwargs:
        return False
    operand = example(node.args[0]) if node.args else None
    if name == "dropout":
        # Otherwise it draws random numbers.
        p: Any
        p, training = (*node.args[1:], None, None)[:2]
        p, training = node.kwargs.get("p", p), node.kwargs.get("training", training)
        return example(node) is operand and (p == 0 or training is False)
    if name in _IDENTITIES:
        return example(node) is operand
    # An activation with `inplace=True` returns its operand.
    return name not in _ELEMENTWISE.split() or example(node) is not operand
