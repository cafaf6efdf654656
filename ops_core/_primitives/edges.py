"""Sums and dot products over edges, each of which joins a source row to a target segment."""

from __future__ import annotations

from typing import Any, NamedTuple

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._keys import Keys, keys_of
from ops_core._primitive import (
    Degree,
    Derivatives,
    Node,
    Operands,
    Param,
    Params,
    Primitive,
    Spec,
    Wanted,
    add,
    first_given,
    or_zeros,
)
from ops_core._primitives import labels

_EDGE_PARAMS = dict.fromkeys(("source", "source_name", "target", "target_name"), Param.TEXT)


class Edges(NamedTuple):
    """Operands 1 and 2 of every primitive here."""

    source: Keys
    target: Keys

    @staticmethod
    def of(xp: AnyBackend, node: Node) -> Edges:
        """A call's edges, with both ends as ids."""
        source, target = keys_of(node, 1, "source"), keys_of(node, 2, "target")
        if target.kind == "offsets":
            ids = labels.label_rows(xp, target.array, source.array.shape[-1], target.name)
            target = Keys(ids, "ids", target.name)
        return Edges(source, target)

    def reversed(self) -> Edges:
        return Edges(self.target, self.source)

    def arrays(self) -> tuple[Tensor, Tensor]:
        return self.source.array, self.target.array

    def params(self) -> dict[str, str]:
        return {**self.source.params("source"), **self.target.params("target")}


class _GatherReduce(Primitive):
    """Operands are table, source, target and perhaps weights."""

    name = "gather_reduce"
    rank = 2
    params = _EDGE_PARAMS | {
        "segments": Param.SIZE,
        "reduce": Param.TEXT,
        "has_fill": Param.FLAG,
        "fill": Param.FILL,
    }

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec((params["segments"], operands[0].shape[-1]), operands[0].dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.MULTILINEAR if params["reduce"] in ("sum", "mean") else Degree.NONLINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        table, weights = node.operands[0], node.operands[3] if len(node.operands) > 3 else None
        edges, g, wants_weights = Edges.of(xp, node), first_given(cotangents), any(wanted[3:])
        if node.params["reduce"] in ("min", "max"):
            winners = _Winners.of_reduction(xp, node, edges)
            by_table = winners.contract(None, g, winners.weights) if wanted[0] else None
            by_weights = winners.contract(table, g, None) if wants_weights else None
        else:
            sources = table.shape[-2]
            if node.params["reduce"] == "mean":
                # In a half type, each edge's share would be rounded, perhaps to 0, before the sum.
                g = _over_counts(xp, widened(xp, g), edges, sources)
                weights = widened(xp, weights) if weights is not None and wanted[0] else weights
                table = widened(xp, table) if wants_weights else table
            by_table = (
                gather_reduce(xp, g, edges.reversed(), sources, weights) if wanted[0] else None
            )
            by_weights = None
            if weights is not None and wants_weights:
                by_weights = gather_dot(xp, table, g, edges, weights.shape[-1])
        return [by_table, None, None, by_weights][: len(wanted)]

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        if self.degree(node.params) is Degree.MULTILINEAR:
            return super().jvp(xp, node, tangents)
        winners = _Winners.of_reduction(xp, node, Edges.of(xp, node))
        pairs = [(tangents[0], winners.weights), *((winners.table, t) for t in tangents[3:])]
        return [
            add(
                *(winners.contract(x, None, w) for x, w in pairs if x is not None and w is not None)
            )
        ]


def _over_counts(xp: AnyBackend, x: Tensor, edges: Edges, sources: Size) -> Tensor:
    """Each target's row of `x`, over its number of live edges."""
    ones = xp.full((*[1] * (x.ndim - 2), sources, 1), 1, x.dtype, x)
    counts = gather_reduce(xp, ones, edges, x.shape[-2])
    return x * xp.where(counts > 0, 1 / counts, 0)


class _GatherDot(Primitive):
    """Operands are a, source, target and b."""

    name = "gather_dot"
    rank = 2
    params = _EDGE_PARAMS | {"heads": Param.SIZE}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec((operands[1].shape[-1], params["heads"]), operands[0].dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.MULTILINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        a, b, edges, g = node.operands[0], node.operands[3], Edges.of(xp, node), cotangents[0]
        by_a = gather_reduce(xp, b, edges.reversed(), a.shape[-2], g) if wanted[0] else None
        return [
            by_a,
            None,
            None,
            gather_reduce(xp, a, edges, b.shape[-2], g) if wanted[3] else None,
        ]


class _ContractWinners(Primitive):
    """Operands are table, source, target, weights, and two of three factors: one like the table,
    one like gather_reduce's result and one like the weights. The result is like the `free` one."""

    name = "contract_winners"
    rank = 2
    params = _EDGE_PARAMS | {"segments": Param.SIZE, "largest": Param.FLAG, "free": Param.INT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        table, weights = operands[0], operands[3]
        shapes = table.shape[-2:], (params["segments"], table.shape[-1]), weights.shape[-2:]
        return [Spec(shapes[params["free"]], table.dtype)]

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        winners, free, g = _Winners.of_contraction(xp, node), node.params["free"], cotangents[0]
        first, second = node.operands[4:]
        # Zeros rather than None: torch calls a gradient that nothing reaches an error.
        flat = [
            or_zeros(xp, None, x, x) if want else None for x, want in zip(node.operands[:4], wanted)
        ]
        return [
            *flat,
            winners.contract(*_with_free(free, g, None, second)) if wanted[4] else None,
            winners.contract(*_with_free(free, g, first, None)) if wanted[5] else None,
        ]

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        winners, free = _Winners.of_contraction(xp, node), node.params["free"]
        pairs = [(tangents[4], node.operands[5]), (node.operands[4], tangents[5])]
        given = [(x, y) for x, y in pairs if x is not None and y is not None]
        return [add(*(winners.contract(*_with_free(free, None, *pair)) for pair in given))]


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
    def of_reduction(xp: AnyBackend, node: Node, edges: Edges) -> _Winners:
        table, source, _, *weights = node.operands
        shape = (*[1] * (table.ndim - 2), source.shape[-1], 1)
        given = weights[0] if weights else xp.full(shape, 1, table.dtype, table)
        return _Winners(
            xp, table, given, edges, node.params["segments"], node.params["reduce"] == "max"
        )

    @staticmethod
    def of_contraction(xp: AnyBackend, node: Node) -> _Winners:
        table, weights, params = node.operands[0], node.operands[3], node.params
        return _Winners(
            xp, table, weights, Edges.of(xp, node), params["segments"], params["largest"]
        )

    def contract(self, *factors: Tensor | None) -> Tensor:
        """Takes the three factors, with None for the one that the result is like."""
        return self.xp.bind(
            CONTRACT_WINNERS,
            self.table,
            *self.edges.arrays(),
            self.weights,
            *(x for x in factors if x is not None),
            **self.edges.params(),
            segments=self.segments,
            largest=self.largest,
            free=[x is None for x in factors].index(True),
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
) -> Tensor:
    """[V, D] to [segments, D]. `weights` is [N, heads], and the heads share out the D columns."""
    return xp.bind(
        GATHER_REDUCE,
        table,
        *edges.arrays(),
        *([] if weights is None else [weights]),
        **edges.params(),
        segments=segments,
        reduce=reduce,
        has_fill=fill is not None,
        fill=0 if fill is None else fill,
    )[0]


def gather_dot(xp: AnyBackend, a: Tensor, b: Tensor, edges: Edges, heads: Size) -> Tensor:
    """[N, heads]: for each edge and head, the dot product of a[source] and b[target]."""
    return xp.bind(GATHER_DOT, a, *edges.arrays(), b, **edges.params(), heads=heads)[0]
