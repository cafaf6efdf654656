"""Sums and dot products over edges, each of which joins a source row to a target segment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import (
    FLAG,
    INT,
    OPTIONAL_FILL,
    SIZE,
    Call,
    Chosen,
    Grouped,
    Operand,
    Param,
    Spec,
    Type,
)
from ops_core._grouping import Grouping
from ops_core._primitive import (
    ByOperand,
    Degree,
    Derivatives,
    Multilinear,
    Primitive,
    Wanted,
    add,
    or_zeros,
)
from ops_core._primitives import labels, sparse
from ops_core._primitives.reduce import gather_rows

_SOURCE, _TARGET = Grouped(into="sources", shareable=True), Grouped(into="segments", shareable=True)
_TABLE, _BY_EDGE = Operand(2, space="sources"), Operand(2, space="rows")


class Edges(NamedTuple):
    source: Grouping
    target: Grouping

    @staticmethod
    def of(xp: AnyBackend, call: Call) -> Edges:
        """A call's edges, with both ends as ids."""
        source, target = call.source, call.target
        if target.kind == "offsets":
            ids = labels.label_rows(xp, target.array, source.array.shape[-1], target.name)
            target = Grouping(ids, "ids", target.name)
        return Edges(source, target)

    def reversed(self) -> Edges:
        return Edges(self.target, self.source)


def _sparse_edges(
    xp: AnyBackend,
    edges: Edges,
    sources: Size,
    targets: Size,
    batch: Sequence[Size],
    shares_targets: bool = False,
) -> tuple[sparse.UsedRows, Edges]:
    """The used sources, and the edges of the whole batch from those."""
    source, target, ids = edges.source, edges.target, edges.target.array
    is_live = (ids >= 0) & (ids < targets) if target.kind == "ids" else ids != -1
    live = Grouping(xp.where(is_live, source.array, -1), "padded", source.name)
    rows = sparse.UsedRows(xp, live, sources, batch)
    if shares_targets:
        return rows, Edges(rows.ids, target._replace(array=sparse.joined(xp, ids, batch)))
    return rows, Edges(rows.ids, sparse.joined_ids(xp, target, batch, targets))


def _sum_by_source(
    xp: AnyBackend,
    cotangent: Tensor,
    by_target: Tensor,
    edges: Edges,
    sources: Size,
    weights: Tensor | None,
    summed: tuple[int, ...],
) -> Tensor:
    """The gradient of a table: for each source, the weighted rows of its edges' targets.

    `cotangent` is `by_target` or `weights`, and has the whole batch.
    """
    batch, own = cotangent.shape[:-2], by_target.shape[:-2]
    shares_targets = all(xp.is_static(n) and n == 1 for n in own)
    pays = sparse.pays(xp, cotangent, edges.source.array.shape[-1], sources, summed)
    if not pays or not (shares_targets or own == batch):
        return gather_reduce(xp, by_target, edges.reversed(), sources, weights, summed=summed)
    rows, edges = _sparse_edges(xp, edges, sources, by_target.shape[-2], batch, shares_targets)
    weights = None if weights is None else sparse.joined(xp, weights, batch)
    by_target = sparse.joined(xp, by_target, own)
    return rows.spread(gather_reduce(xp, by_target, edges.reversed(), rows.count, weights))


class _GatherReduce(Primitive):
    name = "gather_reduce"
    version = 2
    operands = {
        "table": _TABLE,
        "source": _SOURCE,
        "target": _TARGET,
        "weights": replace(_BY_EDGE, optional=True),
    }
    outputs = {"out": Operand(2, space="segments")}
    params = {"segments": SIZE, "reduce": Param(Type.TEXT, "sum"), "fill": OPTIONAL_FILL}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.segments, call.table.shape[-1]), call.table.dtype)]

    def degree(self, params: Mapping[str, Any]) -> Degree:
        return Degree.MULTILINEAR if params["reduce"] in ("sum", "mean") else Degree.NONLINEAR

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        table, weights, edges, g = call.table, call.weights, Edges.of(xp, call), cotangents[0]
        gradients = {}
        if call.reduce in ("min", "max"):
            winners = _Winners.of_reduction(xp, call, edges)
            if "table" in wanted:
                gradients["table"] = winners.by_source(g, wanted["table"])
            if "weights" in wanted:
                gradients["weights"] = winners.contract(table, g, None, summed=wanted["weights"])
            return gradients
        sources = table.shape[-2]
        if call.reduce == "mean":
            # In a half type, each edge's share would be rounded, perhaps to 0, before the sum.
            g = _over_counts(xp, widened(xp, g), edges, sources)
            weights = widened(xp, weights) if weights is not None and "table" in wanted else weights
            table = widened(xp, table) if "weights" in wanted else table
        if "table" in wanted:
            gradients["table"] = _sum_by_source(xp, g, g, edges, sources, weights, wanted["table"])
        if "weights" in wanted:
            gradients["weights"] = gather_dot(
                xp, table, g, edges, weights.shape[-1], wanted["weights"]
            )
        return gradients

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        winners = _Winners.of_reduction(xp, call, Edges.of(xp, call))
        pairs = [(tangents.get("table"), winners.weights), (winners.table, tangents.get("weights"))]
        given = [(x, w) for x, w in pairs if x is not None and w is not None]
        return [add(*(winners.contract(x, None, w) for x, w in given))]


def _over_counts(xp: AnyBackend, x: Tensor, edges: Edges, sources: Size) -> Tensor:
    """Each target's row of `x`, over its number of live edges."""
    ones = xp.full((*[1] * (x.ndim - 2), sources, 1), 1, x.dtype, x)
    counts = gather_reduce(xp, ones, edges, x.shape[-2])
    return x * xp.where(counts > 0, 1 / counts, 0)


class _GatherDot(Multilinear):
    name = "gather_dot"
    operands = {
        "a": _TABLE,
        "source": _SOURCE,
        "target": _TARGET,
        "b": replace(_TABLE, space="segments"),
    }
    outputs = {"out": _BY_EDGE}
    params = {"heads": SIZE}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.source.array.shape[-1], call.heads), call.a.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        a, b, edges, g, gradients = call.a, call.b, Edges.of(xp, call), cotangents[0], {}
        if "a" in wanted:
            gradients["a"] = _sum_by_source(xp, g, b, edges, a.shape[-2], g, wanted["a"])
        if "b" in wanted:
            gradients["b"] = _sum_by_source(xp, g, a, edges.reversed(), b.shape[-2], g, wanted["b"])
        return gradients


def _factor(*spaces: str) -> Operand:
    return Operand(2, space=Chosen("free", spaces))


class _ContractWinners(Primitive):
    """There are three factors: one like the table, one like gather_reduce's result and one like
    the weights. The result is like the `free` one, and `first` and `second` are the others."""

    name = "contract_winners"
    operands = {
        "table": _TABLE,
        "source": _SOURCE,
        "target": Grouped(into="segments"),
        "weights": _BY_EDGE,
        "first": _factor("segments", "sources", "sources"),
        "second": _factor("rows", "rows", "segments"),
    }
    outputs = {"out": _factor("sources", "segments", "rows")}
    params = {"segments": SIZE, "largest": FLAG, "free": INT}

    def results(self, call: Call) -> list[Spec]:
        table = call.table
        shapes = table.shape[-2:], (call.segments, table.shape[-1]), call.weights.shape[-2:]
        return [Spec(shapes[call.free], table.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        winners, g = _Winners.of_contraction(xp, call), cotangents[0]
        # Zeros rather than None: torch calls a gradient that nothing reaches an error.
        flat = {"table": call.table, "weights": call.weights}
        gradients = {name: or_zeros(xp, None, x, x) for name, x in flat.items() if name in wanted}
        for name, others in (("first", (None, call.second)), ("second", (call.first, None))):
            if name in wanted:
                gradients[name] = winners.contract(
                    *_with_free(call.free, g, *others), summed=wanted[name]
                )
        return gradients

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        winners = _Winners.of_contraction(xp, call)
        pairs = [(tangents.get("first"), call.second), (call.first, tangents.get("second"))]
        given = [(x, y) for x, y in pairs if x is not None and y is not None]
        return [add(*(winners.contract(*_with_free(call.free, None, *pair)) for pair in given))]


def _with_free(free: int, factor: Any, *others: Any) -> list[Any]:
    return [*others[:free], factor, *others[free:]]


class _Winners(NamedTuple):
    """The edges that win a min or max."""

    xp: AnyBackend
    table: Tensor
    weights: Tensor
    edges: Edges
    segments: Size
    largest: bool

    @staticmethod
    def of_reduction(xp: AnyBackend, call: Call, edges: Edges) -> _Winners:
        table, weights = call.table, call.weights
        if weights is None:
            shape = (*[1] * (table.ndim - 2), call.source.array.shape[-1], 1)
            weights = xp.full(shape, 1, table.dtype, table)
        return _Winners(xp, table, weights, edges, call.segments, call.reduce == "max")

    @staticmethod
    def of_contraction(xp: AnyBackend, call: Call) -> _Winners:
        return _Winners(
            xp, call.table, call.weights, Edges.of(xp, call), call.segments, call.largest
        )

    def by_source(self, g: Tensor, summed: tuple[int, ...]) -> Tensor:
        """The gradient of the table, from that of the reduction."""
        xp, table, batch = self.xp, self.table, g.shape[:-2]
        is_shared = all(xp.is_static(n) and n == 1 for n in table.shape[:-2])
        if not (is_shared and sparse.pays(xp, g, self.weights.shape[-2], table.shape[-2], summed)):
            return self.contract(None, g, self.weights, summed=summed)
        rows, edges = _sparse_edges(xp, self.edges, table.shape[-2], self.segments, batch)
        table = gather_rows(xp, table.reshape(table.shape[-2:]), rows.used, rows.count)
        g, weights = sparse.joined(xp, g, batch), sparse.joined(xp, self.weights, batch)
        small = _Winners(xp, table, weights, edges, g.shape[0], self.largest)
        return rows.spread(small.contract(None, g, weights))

    def contract(self, *factors: Tensor | None, summed: tuple[int, ...] = ()) -> Tensor:
        """Takes the three factors, with None for the one that the result is like."""
        first, second = (x for x in factors if x is not None)
        return self.xp.bind(
            CONTRACT_WINNERS,
            table=self.table,
            source=self.edges.source,
            target=self.edges.target,
            weights=self.weights,
            first=first,
            second=second,
            segments=self.segments,
            largest=self.largest,
            free=[x is None for x in factors].index(True),
            summed=summed,
        )[0]


GATHER_REDUCE, GATHER_DOT, CONTRACT_WINNERS = _GatherReduce(), _GatherDot(), _ContractWinners()


def gather_reduce(
    xp: AnyBackend,
    table: Tensor,
    edges: Edges,
    segments: Size,
    weights: Tensor | None = None,
    reduce: str = "sum",
    fill: float | None = 0,
    summed: tuple[int, ...] = (),
) -> Tensor:
    """[V, D] to [segments, D]. `weights` is [N, heads], and the heads share out the D columns."""
    return xp.bind(
        GATHER_REDUCE,
        table=table,
        source=edges.source,
        target=edges.target,
        weights=weights,
        segments=segments,
        reduce=reduce,
        fill=fill,
        summed=summed,
    )[0]


def gather_dot(
    xp: AnyBackend, a: Tensor, b: Tensor, edges: Edges, heads: Size, summed: tuple[int, ...] = ()
) -> Tensor:
    """[N, heads]: for each edge and head, the dot product of a[source] and b[target]."""
    source, target = edges
    return xp.bind(GATHER_DOT, a=a, source=source, target=target, b=b, heads=heads, summed=summed)[
        0
    ]
