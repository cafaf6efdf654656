"""What the rules need of a framework, and what they work out once for each list of ids."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from ops_core._arrays import as_matrix
from ops_core._backend import AnyBackend, Tensor
from ops_core._grouping import Grouping
from ops_core._ops.segment.indexing import index_select
from ops_core._ops.segment.reductions import segment_sum
from ops_core._primitives.edges import EdgeEnds, gather_add
from ops_core._rewriting import costs
from ops_core._rewriting.values import Gather, Ids, Projection, Rows, Shape, Sum, Term, width


class Indexing(Protocol):
    """A framework's own gather and scatter, which are the faster for narrow rows."""

    def take(self, table: Tensor, ids: Ids) -> Tensor: ...

    def segment_sum(self, rows: Tensor, ids: Ids) -> Tensor: ...


class Graph:
    """The state of rewriting one straight-line program."""

    def __init__(self, xp: AnyBackend, indexing: Indexing) -> None:
        self.xp, self._indexing = xp, indexing
        # The rewrites that were applied, in words. A front end moves them into its report.
        self.notes: list[str] = []
        self._edges: dict[tuple[Ids, Ids], EdgeEnds] = {}
        self._counts: dict[Ids, Tensor] = {}

    def edges(self, source: Ids, target: Ids) -> EdgeEnds:
        """The prepared edges between two lists of ids."""
        if (back := self._edges.get((target, source))) is not None:
            return back.reversed()
        if (source, target) not in self._edges:
            ends = EdgeEnds(
                *(Grouping(x.array, "ids", "accelerate: ids") for x in (source, target))
            )
            self._edges[source, target] = ends.prepared(self.xp, source.size, target.size, "int32")
        return self._edges[source, target]

    def counts(self, ids: Ids) -> Tensor:
        """`[size]`: how often each id occurs."""
        if ids not in self._counts:
            ones = self.xp.full((ids.count,), 1, "int32", ids.array)
            self._counts[ids] = self.segment_sum(ones, ids)
        return self._counts[ids]

    def masked(self, x: Tensor, ids: Ids, fill: float = 0) -> Tensor:
        """Broadcasts `x` to a row for each node, and fills the rows that no id names.

        Work that moves to the nodes meets rows that the program never read. A NaN in or from such a
        row, times its cotangent of 0, would spoil a gradient.
        """
        is_used = (self.counts(ids) > 0).reshape((ids.size, *[1] * (x.ndim - 1)))
        return self.xp.where(is_used, x, self.xp.full((), fill, x.dtype, x))

    def table(self, ids: Ids, factors: Sequence[Tensor]) -> Tensor:
        """The product of tables that are read by `ids`, and of constants."""
        return factors[0] if len(factors) == 1 else product(self.masked(x, ids) for x in factors)

    def simplified(self, term: Term) -> Term:
        """The same term with one gather for each list of ids, the widest first.

        That one takes in the constants. Gathers of one column become arrays.
        """
        tables: dict[Ids, list[Tensor]] = {}
        for ids, table in sorted(term.gathers, key=lambda x: -width(x.table.shape)):
            tables.setdefault(ids, []).append(table)
        if not tables:
            return term
        next(iter(tables.values())).extend(x for x in term.arrays if x.shape[0] == 1)
        first, *others = [Gather(ids, self.table(ids, xs)) for ids, xs in tables.items()]
        arrays = [x for x in term.arrays if x.shape[0] > 1]
        arrays += [self.take(x) for x in others if x.table.shape[-1] == 1]
        gathers = first, *(x for x in others if x.table.shape[-1] > 1)
        return replace(term, gathers=gathers, arrays=tuple(arrays))

    def take(self, gather: Gather) -> Tensor:
        ids, table = gather
        if width(table.shape) < costs.MIN_WIDTH:
            return self._indexing.take(table, ids)
        return index_select(self.xp, table, 0, ids.array)

    def segment_sum(self, rows: Tensor, ids: Ids) -> Tensor:
        if width(rows.shape) < costs.MIN_WIDTH:
            return self._indexing.segment_sum(rows, ids)
        return segment_sum(self.xp, rows, ids.array, ids.size)

    def spread(self, gather: Gather, shape: Shape) -> Tensor:
        """The table, with its rows broadcast to those of `shape`."""
        return self.xp.broadcast_to(gather.table, (gather.ids.size, *shape[1:]))

    def evaluate(self, rows: Rows) -> Tensor:
        """Builds the array."""
        return self.joined([self.xp.broadcast_to(self._added(x), x[0].shape) for x in rows.parts])

    def _added(self, terms: Sum) -> Tensor:
        """The sum of terms. Plain gathers by two lists of ids are added as they are read."""
        shape, tables, others = terms[0].shape, defaultdict(list), []
        for term in terms:
            if term.is_gather and term.gathers[0].table.shape[1:] == shape[1:]:
                tables[term.gathers[0].ids].append(term.gathers[0].table)
            else:
                others.append(self.multiplied(term))
        gathers = [Gather(ids, total(xs)) for ids, xs in tables.items()]
        if len(gathers) < 2 or width(shape) < costs.MIN_WIDTH:
            return total([*map(self.take, gathers), *others])
        self.notes.append("gather_add")
        (source, a), (target, b), *rest = sorted(gathers, key=lambda x: -x.ids.size)
        others += map(self.take, rest)
        rows = as_matrix(self.xp.broadcast_to(total(others), shape)) if others else None
        edges = self.edges(source, target)
        return gather_add(self.xp, edges, as_matrix(a), as_matrix(b), rows).reshape(shape)

    def multiplied(self, term: Term) -> Tensor:
        """The product of a term's factors, which may still have to be broadcast."""
        projections = [projected(term.projection)] if term.projection else []
        return product([*map(self.take, term.gathers), *projections, *term.arrays])

    def joined(self, parts: Sequence[Tensor], axis: int = -1) -> Tensor:
        return parts[0] if len(parts) == 1 else self.xp.concat(parts, axis)


def projected(projection: Projection) -> Tensor:
    basis, matrix, bias, dot = projection
    rows = dot(basis, matrix)
    return rows if bias is None else rows + with_rank(bias, rows.ndim)


def with_bias_apart(term: Term) -> Sum:
    """Splits `x * (basis @ W + bias)` into `x * (basis @ W)` and `x * bias`.

    The bias must not become one more basis function. That function would get a cotangent of zeros
    where the program has none, and a second derivative would carry a NaN through them.
    """
    if term.projection is None or term.projection.bias is None:
        return (term,)
    bias = with_rank(term.projection.bias, len(term.shape))
    unbiased = replace(term, projection=term.projection._replace(bias=None))
    return unbiased, replace(term, arrays=(*term.arrays, bias), projection=None)


def with_rank(x: Tensor, rank: int) -> Tensor:
    """Gives `x` leading axes of extent 1."""
    return x.reshape((*[1] * (rank - x.ndim), *x.shape))


def total(arrays: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.add, arrays)


def product(arrays: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.mul, arrays)
