"""Maps a simplified term onto a kernel."""

from __future__ import annotations

import math

from ops_core._arrays import as_matrix
from ops_core._backend import Tensor
from ops_core._ops import edges as ops
from ops_core._ops.segment.reductions import segment_max, segment_min
from ops_core._primitives import edges as sparse
from ops_core._primitives.filters import contract_filter
from ops_core._rewriting.graph import Graph, product, projected
from ops_core._rewriting.values import Ids, Term, Value, width


def gather_reduce(graph: Graph, term: Term, target: Ids) -> Tensor:
    """Sums a term by segment. All but its first gather become weights, by head or by channel."""
    graph.notes.append("gather_reduce")
    xp, (gather, *others), row = graph.xp, term.gathers, term.varying_row
    table = as_matrix(xp.broadcast_to(gather.table, (gather.ids.size, *row)))
    edges, heads = graph.edges(gather.ids, target), math.prod(row[:-1])
    by_head = [x for x in term.arrays if x.shape[-1] == 1]
    by_channel = [*map(graph.take, others), *(x for x in term.arrays if x.shape[-1] > 1)]
    by_channel += [projected(term.projection)] if term.projection else []
    weights = product(by_head) if by_head else None
    if weights is not None and (by_channel or width(weights.shape) > 1):
        weights = xp.broadcast_to(weights, (target.count, *row[:-1], 1))
    weights = None if weights is None else as_matrix(weights)
    if not by_channel:
        out = sparse.gather_reduce(xp, table, edges, target.size, weights)
        return out.reshape((target.size, *row))
    rows = product(by_channel)
    is_shared = heads > 1 and width(rows.shape) == rows.shape[-1]
    rows = rows if is_shared else xp.broadcast_to(rows, (target.count, *row))
    factors, dtype = {"a": table, "rows": as_matrix(rows), "weights": weights}, xp.dtype(table)
    out = contract_filter(
        xp, "b", edges, factors, target.size, dtype=dtype, heads=heads, shares_filter=is_shared
    )
    return out.reshape((target.size, *row))


def sums_columns(term: Term) -> bool:
    """Whether a term has gathers, and can be summed along its last axis without being built."""
    return 0 < len({x.ids for x in term.gathers}) <= 2 and not term.has_wide_arrays


def gather_dot(graph: Graph, term: Term) -> Tensor:
    """Sums a term of two gathers along its last axis, which it keeps."""
    graph.notes.append("gather_dot")
    a, b = term.gathers
    tables = graph.spread(a, term.shape), graph.spread(b, term.shape)
    edges, heads = graph.edges(a.ids, b.ids), math.prod(term.shape[1:-1])
    dots = sparse.gather_dot(graph.xp, as_matrix(tables[0]), as_matrix(tables[1]), edges, heads)
    return product([dots.reshape((*term.shape[:-1], 1)), *term.arrays])


def segment_extreme(graph: Graph, value: Value, ids: Ids, initial: Tensor, reduce: str) -> Tensor:
    """The "min" or "max" of each segment and its row of `initial`. Ties share the gradient evenly.

    The rows of `initial` join the data, as one more edge into each segment.
    """
    xp, term = graph.xp, value.formula and value.formula.only
    own = xp.arange(initial.shape[0], ids.array.dtype, initial)
    targets = graph.joined([ids.array, own])
    if term and term.is_gather:
        graph.notes.append("gather_reduce")
        gather = term.gathers[0]
        table = graph.joined([graph.spread(gather, term.shape), initial], 0)
        sources = graph.joined([gather.ids.array, own + gather.ids.size])
        return ops.gather_reduce(xp, table, sources, targets, ids.size, reduce=reduce)
    graph.notes.append(f"segment_{reduce}")
    op = segment_max if reduce == "max" else segment_min
    return op(xp, graph.joined([value.array, initial], 0), targets, ids.size)
