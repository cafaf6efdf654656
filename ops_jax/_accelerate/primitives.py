"""Says which rule each of JAX's primitives falls under.

A reader returns the formula of each result, or None to have the step run as written.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ops_core._rewriting import rules, sums
from ops_core._rewriting.graph import Graph
from ops_core._rewriting.values import Rows, Shape, Term, Value
from ops_jax._accelerate.grouped import has_plain_precision
from ops_jax._accelerate.program import Step, is_part_of_jax

Reader = Callable[[Graph, Step, Sequence[Value]], "Rows | Sequence[Rows] | None"]


def _shape(step: Step) -> Shape:
    return step.outputs[0].aval.shape


def _elementwise(graph: Graph, step: Step, operands: Sequence[Value]) -> Rows | None:
    if step.outputs[0].aval.dtype.name not in ("float32", "float64", "bool"):
        return None
    return rules.elementwise(graph, lambda *xs: step.bind(*xs)[0], operands, _shape(step))


def is_relu(step: Step) -> bool:
    """A custom rule is traced for one shape. This one is known, so it can be called again."""
    if step.name != "custom_jvp_call" or len(step.inputs) != 1:
        return False
    body = step.params["call_jaxpr"].jaxpr
    is_elementwise = [x.aval.shape for x in step.outputs] == [step.inputs[0].aval.shape]
    return body.debug_info.func_name == "relu" and is_part_of_jax(body) and is_elementwise


def _relu(graph: Graph, step: Step, operands: Sequence[Value]) -> Rows | None:
    return rules.elementwise(graph, jax.nn.relu, operands, _shape(step)) if is_relu(step) else None


def _is_of_one_float(step: Step) -> bool:
    (dtype, *others) = {x.aval.dtype for x in (*step.inputs, *step.outputs)}
    return not others and jnp.issubdtype(dtype, jnp.floating)


def _arithmetic(graph: Graph, step: Step, operands: Sequence[Value]) -> Rows | None:
    if (moved := _elementwise(graph, step, operands)) or not _is_of_one_float(step):
        return moved
    a, shape = operands[0], _shape(step)
    if step.name == "neg":
        return rules.multiply(a, Value((), a.dtype, lambda: jnp.full((), -1, a.dtype)), shape)
    if step.name == "mul":
        return rules.multiply(a, operands[1], shape)
    if step.name == "div":
        return rules.divide(a, operands[1], shape)
    return rules.add(graph, a, operands[1], shape)


def _concatenate(graph: Graph, step: Step, operands: Sequence[Value]) -> Rows | None:
    is_last = step.params["dimension"] == len(_shape(step)) - 1
    return rules.concatenate(operands) if is_last else None


def _reshape(graph: Graph, step: Step, operands: Sequence[Value]) -> Rows | None:
    is_reordered = step.name == "reshape" and step.params["dimensions"] is not None
    rows = operands[0].formula
    return None if is_reordered or not rows else rules.reshape(rows, _shape(step))


def _broadcast(graph: Graph, step: Step, operands: Sequence[Value]) -> Rows | None:
    (x,), shape, axes = operands, _shape(step), list(step.params["broadcast_dimensions"])
    extents = dict(zip(axes, x.shape))
    unexpanded = tuple(extents.get(axis, 1) for axis in range(len(shape)))
    if axes != sorted(axes):
        return None
    if x.formula is None:
        return Rows.of(Term(shape, arrays=(jnp.reshape(x.array, unexpanded),)))
    rows = rules.reshape(x.formula, unexpanded)
    return rows and rows.broadcast_to(shape)


def _slice(graph: Graph, step: Step, operands: Sequence[Value]) -> Rows | None:
    rows, params = operands[0].formula, step.params
    if not rows or _shape(step)[0] != rows.shape[0] or set(params["strides"] or [1]) != {1}:
        return None
    for axis, span in enumerate(zip(params["start_indices"], params["limit_indices"])):
        rows = rules.sliced(rows, axis, *map(int, span))
    return rows


def _split(graph: Graph, step: Step, operands: Sequence[Value]) -> list[Rows] | None:
    rows, axis = operands[0].formula, step.params["axis"]
    bounds = [0, *itertools.accumulate(map(int, step.params["sizes"]))]
    if not rows or axis == 0:
        return None
    return [rules.sliced(rows, axis, *span) for span in itertools.pairwise(bounds)]


def _reduce_sum(graph: Graph, step: Step, operands: Sequence[Value]) -> Rows | None:
    (x,), axes = operands, step.params["axes"]
    if not x.formula or not _is_of_one_float(step):
        return None
    if 0 not in axes:
        return rules.without_kept_axes(graph, sums.sum_within_rows(graph, x, axes), _shape(step))
    if len(x.shape) - 1 in axes and x.shape[-1] > 1:
        dots = sums.sum_within_rows(graph, x, [len(x.shape) - 1])
        return dots and Rows.of_array(graph.evaluate(dots).sum(axes))
    row = sums.sum_over_edges(graph, x)
    return None if row is None else Rows.of_array(row.sum(axes))


def _dot_general(graph: Graph, step: Step, operands: Sequence[Value]) -> Rows | None:
    if not _is_of_one_float(step) or not has_plain_precision(step):
        return None
    (a, b), shape = operands, _shape(step)
    (left, right), (batch, other_batch) = (map(list, x) for x in step.params["dimension_numbers"])
    leading, last = list(range(len(a.shape) - 1)), len(a.shape) - 1

    def dot(axes: Any, x: Any, y: Any) -> Any:
        return lax.dot_general(x, y, (axes, ((), ())), step.params["precision"], x.dtype)

    if last < 1:
        return None
    if batch:
        is_by_row = (left, batch) == (right, other_batch) and batch == leading[: len(batch)]
        if not is_by_row or a.shape != b.shape or len(left + batch) <= last:
            return None
        return rules.without_kept_axes(graph, sums.dot_rows(graph, a, b, left), shape)
    if left == right == leading and len(b.shape) == len(a.shape):
        contract = partial(dot, (leading, leading))
        if (out := sums.outer(graph, a, b, contract)) is not None:
            return Rows.of_array(out)
        out = sums.outer(graph, b, a, contract)
        return None if out is None else Rows.of_array(out.T)
    if left != [last] or len(b.shape) > 2 or (len(b.shape) == 1 and not a.has_gathers):
        return None
    matrix = jnp.reshape(b.array if right == [0] else b.array.T, (a.shape[-1], -1))
    rows = sums.matmul(graph, a, matrix, lambda x, y: dot(([x.ndim - 1], [0]), x, y))
    return rules.without_kept_axes(graph, rows, shape)


_ELEMENTWISE = (
    "abs convert_element_type cos eq erf erfc exp exp2 expm1 ge gt integer_pow le log log1p "
    "logistic lt max min ne pow rsqrt select_n sign sin sqrt square stop_gradient sub tanh"
)
POINTWISE: dict[str, Reader] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(("add", "add_any", "div", "mul", "neg"), _arithmetic),
}
READERS: dict[str, Reader] = {
    **POINTWISE,
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "custom_jvp_call": _relu,
    "dot_general": _dot_general,
    "reduce_sum": _reduce_sum,
    "slice": _slice,
    "split": _split,
}
