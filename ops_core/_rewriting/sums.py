"""The rules for operations that add: by segment, within a row, and matrix products.

These are where a formula ends in a kernel. Each returns None if it would gain nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ops_core._backend import Tensor
from ops_core._rewriting import costs, filters, kernels
from ops_core._rewriting.graph import Graph, product, total, with_bias_apart, with_rank
from ops_core._rewriting.rules import multiply
from ops_core._rewriting.values import (
    Dot,
    Gather,
    Ids,
    Projection,
    Rows,
    Sum,
    Term,
    Value,
    with_extent,
)


def segment_sum(graph: Graph, value: Value, ids: Ids) -> Tensor | None:
    if not value.formula or not any(map(_gains_by_segment, value.formula.terms)):
        return None
    return _by_segment(graph, value.formula, ids)


def _gains_by_segment(term: Term) -> bool:
    return bool(term.gathers) or (term.shape[-1] > 1 and not term.has_wide_arrays)


def _by_segment(graph: Graph, rows: Rows, ids: Ids) -> Tensor:
    sums = [_part_by_segment(graph, part, ids) for part in rows.parts]
    shapes = [with_extent(part[0].shape, 0, ids.size) for part in rows.parts]
    return graph.joined(list(map(graph.xp.broadcast_to, sums, shapes)))


def _part_by_segment(graph: Graph, part: Sum, ids: Ids) -> Tensor:
    """Factors that are the same throughout a segment move past its sum."""
    shared, rests = zip(*(x for term in part for x in _split_shared(graph, term, ids)))
    filtered = filters.sums_by_segment(graph, [x for x in rests if filters.has_filter(x, 1)], ids)

    def summed(factors: Sequence[Tensor], rest: Term) -> Tensor:
        if id(rest) in filtered:
            sums = filtered[id(rest)]
        elif rest.gathers:
            sums = kernels.gather_reduce(graph, rest, ids)
        elif rest.projection and not rest.has_wide_arrays:
            sums = _project_after_sum(graph, rest.projection, rest.arrays, ids)
        elif rest.factor_count:
            sums = graph.segment_sum(graph.multiplied(rest), ids)
        else:
            graph.notes.append("a count")
            sums = _counts(graph, ids, factors[0], len(rest.shape))
        return product([sums, *(graph.masked(x, ids) for x in factors)])

    return total(map(summed, shared, rests))


def _split_shared(graph: Graph, term: Term, ids: Ids) -> Iterator[tuple[list[Tensor], Term]]:
    """The tables that a term reads by `ids` and its constants, and then the rest of it.

    The bias of a filter gives a second such pair.
    """
    shared = [x.table for x in term.gathers if x.ids is ids]
    shared += [x for x in term.arrays if x.shape[0] == 1]
    gathers = tuple(x for x in term.gathers if x.ids is not ids)
    arrays = tuple(x for x in term.arrays if x.shape[0] > 1)
    rest = graph.simplified(replace(term, gathers=gathers, arrays=arrays))
    for piece in with_bias_apart(rest) if filters.has_filter(rest, 1) else [rest]:
        bias = piece.arrays[len(rest.arrays) :]
        yield [*shared, *bias], replace(piece, arrays=rest.arrays)


def _counts(graph: Graph, ids: Ids, like: Tensor, rank: int) -> Tensor:
    return graph.xp.cast(graph.counts(ids), like.dtype).reshape((ids.size, *[1] * (rank - 1)))


def _project_after_sum(
    graph: Graph, projection: Projection, scales: Sequence[Tensor], ids: Ids
) -> Tensor:
    """The sum of `scale * (basis @ matrix)` is `sum(scale * basis) @ matrix`."""
    graph.notes.append("a product after the sum")
    basis, matrix, bias, dot = projection
    out = dot(graph.segment_sum(product([basis, *scales]), ids), matrix)
    if bias is not None and scales:
        out = out + graph.segment_sum(product(scales), ids) * with_rank(bias, out.ndim)
    elif bias is not None:
        out = out + _counts(graph, ids, bias, out.ndim) * with_rank(bias, out.ndim)
    return graph.masked(out, ids)


def sum_over_edges(graph: Graph, value: Value) -> Tensor | None:
    """Sums along the first axis, which it keeps, by way of the nodes."""
    if not value.has_gathers or not value.is_precise:
        return None

    def summed(term: Term) -> Tensor:
        rows = Rows.of(term)
        if not term.gathers:
            return graph.xp.sum(graph.evaluate(rows), [0])
        return graph.xp.sum(_by_segment(graph, rows, term.gathers[0].ids), [0])

    return graph.joined([total(map(summed, part)) for part in value.rows.parts])


def sum_within_rows(graph: Graph, value: Value, axes: Sequence[int]) -> Rows | None:
    """Sums along `axes`, which it keeps with extent 1."""
    rows, last = value.rows, len(value.shape) - 1
    axes = [axis for axis in axes if value.shape[axis] > 1]
    if not axes:
        return rows
    if not rows.has_gathers:
        return None
    if last not in axes:
        count = math.prod(value.shape[axis] for axis in axes)
        if not (value.is_precise and costs.keeps_sums([part * count for part in rows.parts])):
            return None
        return Rows(tuple(tuple(_unrolled(part, axes)) for part in rows.parts))
    if not value.is_precise and (len(axes) > 1 or not rows.only):
        return None
    if not any(map(kernels.sums_columns, rows.terms)):
        return None
    shape = with_extent(value.shape, last, 1)
    terms = [
        x for t in rows.terms for x in (with_bias_apart(t) if kernels.sums_columns(t) else [t])
    ]
    fused, rest = _partition(graph, terms, lambda x: filters.has_filter(x, 2))
    sums = [*filters.sums_of_columns(graph, fused), *(_sum_of_columns(graph, x) for x in rest)]
    dots = total(graph.xp.broadcast_to(x, shape) for x in sums)
    return Rows.of_array(graph.xp.sum(dots, [axis for axis in axes if axis != last]))


def _partition(
    graph: Graph, terms: Sequence[Term], is_fused: Callable[[Term], bool]
) -> tuple[list[Term], list[Term]]:
    """The simplified terms that a kernel takes, and the others as they were."""
    pairs = [(graph.simplified(term), term) for term in terms]
    return [x for x, _ in pairs if is_fused(x)], [term for x, term in pairs if not is_fused(x)]


def _unrolled(terms: Sequence[Term], axes: Sequence[int]) -> Sequence[Term]:
    for axis in axes:
        terms = [x.sliced(axis, i, i + 1) for x in terms for i in range(x.shape[axis])]
    return terms


def _sum_of_columns(graph: Graph, term: Term) -> Tensor:
    xp, last = graph.xp, len(term.shape) - 1
    if not kernels.sums_columns(term):
        return xp.sum(graph.evaluate(Rows.of(term)), [last])
    if term.projection:
        # sum(x * (basis @ matrix)) is sum(basis * (x @ matrix.T)).
        basis, matrix, bias, dot = term.projection
        assert bias is None
        matrix = xp.broadcast_to(matrix, (matrix.shape[0], term.shape[-1]))
        back = _term_times(graph, replace(term, projection=None), matrix.mT, dot)
        return xp.sum(basis * graph.multiplied(back), [last])
    term = graph.simplified(term)
    if len(term.gathers) > 1:
        return kernels.gather_dot(graph, term)
    graph.notes.append("a sum on the nodes")
    table = xp.sum(graph.spread(term.gathers[0], term.shape), [last])
    return product([graph.take(Gather(term.gathers[0].ids, table)), *term.arrays])


def matmul(graph: Graph, value: Value, matrix: Tensor, dot: Dot) -> Rows | None:
    """`concat([e, x[s], x[r]]) @ W` is `e @ W1 + (x @ W2)[s] + (x @ W3)[r]`."""
    columns = matrix.shape[1]
    shape = (*value.shape[:-1], columns)
    if not value.is_precise:
        return None
    if not _gains_by_product(graph, value, columns):
        projection = Projection(value.array, matrix, None, dot)
        return Rows.of(Term(shape, projection=projection, is_rounded=True))
    terms = []
    for part, start, stop in value.rows.spans():
        pairs, rest = _partition(graph, part, lambda x: filters.is_pair(x, columns))
        for dots in filters.projected_pairs(graph, pairs, matrix[start:stop]):
            terms.append(Term(shape, arrays=(dots.reshape(shape),), is_rounded=True))
        terms += [_term_times(graph, term, matrix[start:stop], dot) for term in rest]
    return Rows.of(*terms)


def _has_one_table(term: Term) -> bool:
    """Whether a product with a matrix can move to the nodes."""
    return len({x.ids for x in term.gathers}) == 1 and not (term.projection or term.has_wide_arrays)


def _gains_by_product(graph: Graph, value: Value, columns: int) -> bool:
    """Whether some term of a product with so many `columns` needs no row for each edge."""
    terms = value.rows.terms if value.has_gathers else []
    return any(_has_one_table(x) or filters.is_pair(graph.simplified(x), columns) for x in terms)


def _term_times(graph: Graph, term: Term, matrix: Tensor, dot: Dot) -> Term:
    shape = (*term.shape[:-1], matrix.shape[1])
    if not _has_one_table(term):
        basis = graph.evaluate(Rows.of(term))
        return Term(shape, projection=Projection(basis, matrix, None, dot), is_rounded=True)
    graph.notes.append("a product on the nodes")
    term = graph.simplified(term)
    ((ids, table),) = term.gathers
    table = graph.xp.broadcast_to(table, (*table.shape[:-1], term.shape[-1]))
    moved = Gather(ids, dot(graph.masked(table, ids), matrix))
    return Term(shape, (moved,), term.arrays, is_rounded=True)


def outer(
    graph: Graph, a: Value, b: Value, contract: Callable[[Tensor, Tensor], Tensor]
) -> Tensor | None:
    """`contract(a, b)` is `a.T @ b`, over all axes but the last: the gradient of a matrix.

    `x[s].T @ b` is `x.T @ segment_sum(b, s)`.
    """
    columns = b.shape[-1]
    if not (a.is_precise and _gains_by_product(graph, a, columns)):
        return None

    def contracted(term: Term) -> Tensor:
        if not _has_one_table(term):
            return contract(graph.evaluate(Rows.of(term)), b.array)
        graph.notes.append("a product on the nodes")
        term = graph.simplified(term)
        gather, rows = term.gathers[0], b.rows if b.has_gathers else Rows.of_array(b.array)
        scaled = rows.mapped(lambda x: replace(x, arrays=x.arrays + term.arrays))
        table = graph.masked(graph.spread(gather, term.shape), gather.ids)
        return contract(table, _by_segment(graph, scaled, gather.ids))

    def of_part(part: Sum) -> Tensor:
        pairs, rest = _partition(graph, part, lambda x: filters.is_pair(x, columns))
        fused = filters.contracted_pairs(graph, pairs, b.array) if pairs else ()
        return total([*fused, *map(contracted, rest)])

    return graph.joined(list(map(of_part, a.rows.parts)), 0)


def dot_rows(graph: Graph, a: Value, b: Value, axes: Sequence[int]) -> Rows | None:
    """`sum(a * b)` along `axes`, for two values of one shape."""
    rows = multiply(a, b, a.shape)
    if rows is None:
        return None
    return sum_within_rows(graph, Value(a.shape, a.dtype, lambda: graph.evaluate(rows), rows), axes)
