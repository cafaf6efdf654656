"""Carries formulas through a program's operations.

Each rule returns the formula of its result, or None if the operation has to run as written.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace

from ops_core._backend import Tensor
from ops_core._rewriting import costs
from ops_core._rewriting.graph import Graph, product, with_bias_apart, with_rank
from ops_core._rewriting.values import Gather, Rows, Shape, Sum, Term, Value, aligned, width


def _formula(value: Value, shape: Shape) -> Rows:
    """An operand of an elementwise operation, broadcast to the shape of the result."""
    rows = value.formula or Rows.of_array(with_rank(value.array, len(shape)))
    return rows.broadcast_to(shape)


def _is_constant(value: Value) -> bool:
    if value.formula is None:
        return value.shape[:1] in ((), (1,))
    return value.formula.only is not None and value.formula.only.is_constant


def elementwise(
    graph: Graph, function: Callable[..., Tensor], operands: Sequence[Value], shape: Shape
) -> Rows | None:
    """`f(x[s], y[s], c)` is `f(x, y, c)[s]`, for constants `c`."""
    varying = [x.formula and x.formula.only for x in operands if not _is_constant(x)]
    ids = {term.gathers[0].ids if term and term.is_gather else None for term in varying}
    if len(ids) != 1 or (shared := ids.pop()) is None:
        return None
    if any(x.dtype in ("float16", "bfloat16") for x in operands):
        return None
    terms = [_formula(x, shape).terms[0] for x in operands]
    tables = [term.gathers[0].table if term.gathers else term.arrays[0] for term in terms]
    by_node = shared.size, *shape[1:]
    table = function(*(graph.masked(graph.xp.broadcast_to(x, by_node), shared, 1) for x in tables))
    return Rows.of(Term(shape, (Gather(shared, table),)))


def multiply(a: Value, b: Value, shape: Shape) -> Rows | None:
    left, right = _factor(a, b, shape), _factor(b, a, shape)
    if not a.is_precise and any(len(x.terms) * x.terms[0].factor_count > 1 for x in (left, right)):
        return None
    if all(any(term.projection for term in x.terms) for x in (left, right)):
        right = Rows.of_array(b.array).broadcast_to(shape)
    if not any(term.gathers or term.projection for term in left.terms + right.terms):
        return None
    parts = [
        tuple(itertools.starmap(_times, itertools.product(*sums))) for sums in aligned(left, right)
    ]
    return Rows(tuple(parts)) if costs.keeps_sums(parts) else None


def _factor(value: Value, other: Value, shape: Shape) -> Rows:
    """A projection that no kernel would take is built here, so that all its uses share it."""
    rows = _formula(value, shape)
    if other.has_gathers and not value.has_gathers:
        projections = [term.projection for term in rows.terms if term.projection]
        if not all(costs.fuses_projection(*x.matrix.shape) for x in projections):
            return Rows.of_array(value.array).broadcast_to(shape)
    return rows


def _times(a: Term, b: Term) -> Term:
    gathers, arrays = a.gathers + b.gathers, a.arrays + b.arrays
    return Term(a.shape, gathers, arrays, a.projection or b.projection, is_rounded=True)


def divide(a: Value, b: Value, shape: Shape) -> Rows | None:
    """A quotient is a product, if the divisor is not itself a row for each edge."""
    if a.formula is None or not a.is_precise or b.has_gathers:
        return None
    only = b.formula and b.formula.only
    divisor = only.arrays[0] if only and only.factor_count == len(only.arrays) == 1 else b.array
    if Rows.of_array(with_rank(divisor, len(shape))).terms[0].has_wide_arrays:
        return None
    return multiply(a, Value(tuple(divisor.shape), b.dtype, lambda: 1 / divisor), shape)


def add(graph: Graph, a: Value, b: Value, shape: Shape) -> Rows | None:
    """Keeps a sum as its terms, which later rules may then take one by one.

    That would lose the exact cancellation in `x[s] + -x[r]`. So one term has to be rounded already,
    and a difference is never kept.
    """
    if not a.is_precise:
        return None
    if _is_constant(a) != _is_constant(b):
        rows, constant = (b, a) if _is_constant(a) else (a, b)
        return _add_constant(graph, _formula(rows, shape), _formula(constant, shape).terms[0])
    if not (a.has_gathers or b.has_gathers):
        terms = [x.formula.only for x in (a, b) if x.formula and x.shape == shape]
        return _add_projections(*terms) if len(terms) == 2 else None
    parts = [x + y for x, y in aligned(_formula(a, shape), _formula(b, shape))]
    is_kept = all(any(x.is_rounded for x in part) for part in parts)
    return Rows(tuple(parts)) if is_kept and costs.keeps_sums(parts) else None


def _add_projections(a: Term | None, b: Term | None) -> Rows | None:
    """`s * (x @ W) + t * (y @ W)` is `(s * x + t * y) @ W`: the tangent of a filter."""
    if not (a and b and a.projection and b.projection):
        return None
    if a.projection.matrix is not b.projection.matrix:
        return None
    if any(x.shape[-1] > 1 for x in (*a.arrays, *b.arrays)):
        return None
    basis = product([a.projection.basis, *a.arrays]) + product([b.projection.basis, *b.arrays])
    projection = a.projection._replace(basis=basis, bias=None)
    biases = [x for term in (a, b) for x in with_bias_apart(term)[1:]]
    return Rows.of(Term(a.shape, projection=projection, is_rounded=True), *biases)


def _add_constant(graph: Graph, rows: Rows, constant: Term) -> Rows | None:
    """A bias joins a table or a projection."""
    if len(rows.parts) > 1:
        return None
    (terms,), (bias,) = rows.parts, constant.arrays
    for i, term in enumerate(terms):
        if term.is_gather and len(terms) > 1:
            ids, table = term.gathers[0]
            term = replace(term, gathers=(Gather(ids, table + bias),))
        elif term.projection and len(terms) == term.factor_count == 1:
            _, matrix, old, _ = term.projection
            if not width(bias.shape) == bias.shape[-1] == matrix.shape[1]:
                return None
            new = bias.reshape((1, bias.shape[-1]))
            new = new if old is None else operator.add(old, new)
            term = replace(term, projection=term.projection._replace(bias=new))
        else:
            continue
        return Rows.of(*terms[:i], term, *terms[i + 1 :])
    return None


def concatenate(operands: Sequence[Value]) -> Rows | None:
    """Along the last axis."""
    if not any(x.has_gathers for x in operands):
        return None
    parts: list[Sum] = [part for x in operands if x.shape[-1] for part in x.rows.parts]
    return Rows(tuple(parts))


def sliced(rows: Rows, axis: int, start: int, stop: int) -> Rows:
    if axis == len(rows.shape) - 1:
        return rows.columns(start, stop)
    return rows.mapped(lambda term: term.sliced(axis, start, stop))


def without_kept_axes(graph: Graph, rows: Rows | None, shape: Shape) -> Rows | None:
    """Gives the result of a sum, which keeps its axes, the shape that the program expects."""
    if rows is None or rows.shape == shape:
        return rows
    return reshape(rows, shape) or Rows.of_array(graph.evaluate(rows).reshape(shape))


def reshape(rows: Rows, shape: Shape) -> Rows | None:
    """Reshapes each row."""
    old = rows.shape
    if len(shape) < 2 or shape[0] != old[0]:
        return None
    before, after = ([i for i, n in enumerate(x[:-1]) if n > 1] for x in (old, shape))
    if old[-1] == shape[-1] and [old[i] for i in before] == [shape[i] for i in after]:
        # Only axes of extent 1 come and go.
        def moved(given: Sequence[int]) -> Shape:
            extents = {j: given[i] for i, j in zip(before, after)}
            return (*(extents.get(j, 1) for j in range(len(shape) - 1)), given[-1])

        return rows.mapped(lambda t: t.mapped(moved(t.shape), lambda x: x.reshape(moved(x.shape))))
    factors = [x for t in rows.terms for x in (*t.arrays, *(table for _, table in t.gathers))]
    is_plain = len(rows.parts) == 1 and not any(term.projection for term in rows.terms)
    if not is_plain or any(width(x.shape) not in (1, width(old)) for x in factors):
        return None

    def change(x: Tensor) -> Tensor:
        return x.reshape((x.shape[0], *(min(n, width(x.shape)) for n in shape[1:])))

    return rows.mapped(lambda term: term.mapped(shape, change))
