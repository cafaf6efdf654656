"""Maps simplified terms onto `contract_filter`, the kernel of a continuous filter.

Most of its time goes into each edge's projection. So terms that have the same ids and the same
projection are laid side by side as heads, and share one call. The gradient of a filter that several
vector components share is a sum of such terms.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from ops_core._arrays import as_matrix
from ops_core._backend import Tensor
from ops_core._primitives.filters import contract_filter
from ops_core._rewriting import costs
from ops_core._rewriting.graph import Graph, product
from ops_core._rewriting.values import Ids, Term, width


def has_filter(term: Term, ends: int) -> bool:
    """Whether a term is the product of so many gathers, weights by head, and a filter to fuse.

    The kernel takes no bias, so that has to be split off first.
    """
    if not term.projection or len(term.gathers) != ends or term.has_wide_arrays:
        return False
    basis, matrix = term.projection.basis, term.projection.matrix
    is_one_filter = width(basis.shape) == basis.shape[-1] and matrix.shape[1] == term.shape[-1]
    return is_one_filter and costs.fuses_projection(*matrix.shape)


def is_pair(term: Term, columns: int) -> bool:
    """Whether a term is `x[s] * y[r]`, and can be projected onto so many `columns` in a kernel."""
    if term.projection or len(term.gathers) != 2 or term.has_wide_arrays:
        return False
    return width(term.shape) == term.shape[-1] and costs.fuses_projection(columns, term.shape[-1])


class _Heads:
    """Terms of one shape that share a call."""

    def __init__(self, graph: Graph, terms: Sequence[Term]) -> None:
        self.graph, self.terms = graph, terms
        self.ends = [gather.ids for gather in terms[0].gathers]
        self.rows = [(*term.varying_row[:-1], term.shape[-1]) for term in terms]
        self.counts = [math.prod(row[:-1]) for row in self.rows]
        # A number for each edge that all terms have, such as a cutoff, is kept out of the kernel's
        # weights. Each factor that a kernel takes costs another call in every gradient.
        self.scales: list[Tensor] = []
        self.weights = [list(term.arrays) for term in terms]
        for x in terms[0].arrays:
            if width(x.shape) == 1 and all(id(x) in map(id, arrays) for arrays in self.weights):
                self.scales.append(as_matrix(x))
                for arrays in self.weights:
                    del arrays[[*map(id, arrays)].index(id(x))]

    def contract(self, free: str, target: Ids, **factors: Tensor) -> Tensor:
        graph, xp, heads = self.graph, self.graph.xp, sum(self.counts)
        for name, ids in zip("ab", self.ends):
            tables = [dict(term.gathers)[ids] for term in self.terms]
            factors[name] = self._joined(tables, [(ids.size, *row) for row in self.rows])
        if free != "weights" and any(self.weights):
            one = xp.full((), 1, factors["a"].dtype, factors["a"])
            shapes = [(target.count, *row[:-1], 1) for row in self.rows]
            factors["weights"] = self._joined([product(x or [one]) for x in self.weights], shapes)
        edges, dtype = graph.edges(self.ends[0], target), xp.dtype(factors["a"])
        return contract_filter(
            xp, free, edges, factors, target.size, dtype=dtype, heads=heads, shares_filter=heads > 1
        )

    def filter(self, scales: Sequence[Tensor]) -> dict[str, Tensor]:
        assert self.terms[0].projection and self.terms[0].projection.bias is None
        basis, matrix, _, _ = self.terms[0].projection
        return {"rows": product([as_matrix(basis), *scales]), "projection": matrix}

    def split(self, out: Tensor, columns: int) -> Iterator[Tensor]:
        """Each term's part of a result that has so many `columns` for each head."""
        bounds = itertools.pairwise([0, *itertools.accumulate(self.counts)])
        for (start, stop), row in zip(bounds, self.rows):
            yield out[:, start * columns : stop * columns].reshape((-1, *row[:-1], columns))

    def _joined(self, arrays: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> Tensor:
        whole = map(self.graph.xp.broadcast_to, arrays, shapes)
        return self.graph.joined(list(map(as_matrix, whole)))


def _by_call(graph: Graph, terms: Iterable[Term], note: str) -> list[_Heads]:
    groups = defaultdict(list)
    for term in terms:
        graph.notes.append(note)
        factors = map(id, term.projection[:2] if term.projection else ())
        groups[frozenset(x.ids for x in term.gathers), *factors].append(term)
    return [_Heads(graph, group) for group in groups.values()]


def sums_by_segment(graph: Graph, terms: Iterable[Term], target: Ids) -> dict[int, Tensor]:
    """The sum of each `x[s] * filter`, under the `id` of its term."""
    sums: dict[int, Tensor] = {}
    for heads in _by_call(graph, terms, "gather_reduce with a projection"):
        out = heads.contract("b", target, **heads.filter(heads.scales))
        sums |= dict(zip(map(id, heads.terms), heads.split(out, heads.rows[0][-1])))
    return sums


def sums_of_columns(graph: Graph, terms: Iterable[Term]) -> Iterator[Tensor]:
    """Each `x[s] * y[r] * filter`, summed along its last axis: the gradient of a cutoff."""
    for heads in _by_call(graph, terms, "gather_dot with a projection"):
        out = heads.contract("weights", heads.ends[1], **heads.filter([]))
        for term, dots in zip(heads.terms, heads.split(out, 1)):
            yield product([dots, *term.arrays])


def projected_pairs(graph: Graph, terms: Iterable[Term], matrix: Tensor) -> Iterator[Tensor]:
    """Terms of `sum(x[s] * y[r]) @ matrix`, as matrices: the gradient of a filter's basis."""
    for heads in _by_call(graph, terms, "gather_dot with a projection"):
        yield product([heads.contract("rows", heads.ends[1], projection=matrix.mT), *heads.scales])


def contracted_pairs(graph: Graph, terms: Iterable[Term], basis: Tensor) -> Iterator[Tensor]:
    """Terms of `sum(x[s] * y[r]).T @ basis`: the gradient of a filter's matrix."""
    for heads in _by_call(graph, terms, "gather_dot with a projection"):
        rows = product([as_matrix(basis), *heads.scales])
        yield heads.contract("projection", heads.ends[1], rows=rows).mT
