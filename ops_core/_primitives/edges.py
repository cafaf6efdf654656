"""SpMM and SDDMM over a list of edges, each of which joins a source row to a target segment.

An edge is *live* unless one of its ends is padding or slack.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, DType, Size, Tensor
from ops_core._declaration import (
    DTYPE,
    FLAG,
    INT,
    OFF,
    OPTIONAL_FILL,
    SIZE,
    Call,
    Chosen,
    Grouped,
    Layout,
    Operand,
    Param,
    Spec,
    Type,
)
from ops_core._grouping import Grouping
from ops_core._primitive import (
    BY_ROW,
    BY_SEGMENT,
    ByOperand,
    Degree,
    Derivatives,
    Linear,
    Multilinear,
    Primitive,
    Wanted,
    add,
    zero_gradient,
)
from ops_core._primitives.jagged import labels
from ops_core._primitives.prepared import PREPARE_EDGES, sorted_twice, unsorted
from ops_core._primitives.segment.reduce import (
    COMPLEX_PARTS,
    count_rows,
    gather_rows,
    inverse_counts,
    sum_reads,
    with_real_fill,
)
from ops_core._primitives.shared import sparse

SOURCE, TARGET = Grouped(into="sources", shareable=True), Grouped(into="segments", shareable=True)
TABLE = Operand(2, Layout.TABLE, "sources")


def promoted(a: DType, b: DType) -> DType:
    """The narrowest dtype that holds two floats."""
    if a == b:
        return a
    return "float64" if max(a.itemsize, b.itemsize) == 8 else "float32"


class EdgeEnds(NamedTuple):
    """The two ends of N edges. Sources are ids, and targets are ids or CSR offsets."""

    source: Grouping
    target: Grouping

    @staticmethod
    def of(xp: AnyBackend, call: Call) -> EdgeEnds:
        return EdgeEnds(call.source, call.target).by_ids(xp)

    def by_ids(self, xp: AnyBackend) -> EdgeEnds:
        source, target = self
        if target.kind != "offsets":
            return self
        ids = labels.label_rows(xp, target.array, source.array.shape[-1], target.name)
        return EdgeEnds(source, Grouping(ids, "ids", target.name))

    def are_prepared(self) -> bool:
        return len(self.source.prepared) == len(self.target.prepared) == 4

    def prepared(self, xp: AnyBackend, sources: Size, targets: Size, dtype: str) -> EdgeEnds:
        """The same edges with their CSR forms, whose positions have the given `dtype`."""
        out = xp.bind(
            PREPARE_EDGES, **self._asdict(), sources=sources, targets=targets, dtype=dtype
        )
        return self.with_prepared(out)

    def with_prepared(self, out: Sequence[Tensor]) -> EdgeEnds:
        """The same edges, given the results of `prepare_edges` for them."""
        ends = zip(self, (out[:6], out[6:]))
        return EdgeEnds(*(Grouping(x[0], "ids", end.name, (*x[1:3], *x[4:])) for end, x in ends))

    def reversed(self) -> EdgeEnds:
        return EdgeEnds(self.target, self.source)

    def counts(self, xp: AnyBackend, sources: Size, targets: Size) -> Tensor:
        """Each target's number of live edges."""
        if self.are_prepared():
            return self.target.prepared[3]
        ids = xp.where(_is_live(self.source, sources), self.target.array, -1)
        return count_rows(xp, Grouping(ids, "ids", self.target.name), ids.shape[-1], targets)


def _is_live(ends: Grouping, count: Size) -> Tensor:
    ids = ends.array
    return (ids >= 0) & (ids < count) if ends.kind == "ids" else ids != -1


def sparse_pays(
    xp: AnyBackend, cotangent: Tensor, edges: EdgeEnds, table: Tensor, summed: tuple[int, ...]
) -> bool:
    """Whether to compute a table's gradient for its used rows only.

    It never pays for a half-precision table, as XLA would widen the whole gradient to add to a few
    rows.
    """
    reads = edges.source.array.shape[-1]
    return table.dtype.itemsize > 2 and sparse.pays(xp, cotangent, reads, table.shape[-2], summed)


def sparse_edges(
    xp: AnyBackend,
    edges: EdgeEnds,
    sources: Size,
    targets: Size,
    batch: Sequence[Size],
    shares_targets: bool = False,
) -> tuple[sparse.UsedRows, EdgeEnds]:
    """Finds the sources that are used, and joins the batch into one list of edges from those."""
    source, target, ids = edges.source, edges.target, edges.target.array
    read = xp.where(_is_live(target, targets), source.array, -1)
    live = Grouping(read, "ids" if source.kind == "ids" else "padded", source.name)
    rows = sparse.UsedRows(xp, live, sources, batch)
    if shares_targets:
        return rows, EdgeEnds(rows.ids, target.with_ids(sparse.joined(xp, ids, batch)))
    return rows, EdgeEnds(rows.ids, sparse.joined_ids(xp, target.with_ids(ids), batch, targets))


def sum_by_source(
    xp: AnyBackend,
    cotangent: Tensor,
    by_target: Tensor,
    edges: EdgeEnds,
    table: Tensor,
    weights: Tensor | None,
    summed: tuple[int, ...],
    sorted_copy: int = 0,
) -> Tensor:
    """The gradient of `table`: for each source, the weighted sum of `by_target` over its edges.

    `cotangent` is whichever of `by_target` and `weights` is the incoming gradient, and so has the
    full batch shape.
    """
    batch, target_batch = cotangent.shape[:-2], by_target.shape[:-2]
    shares_targets = all(xp.is_static(n) and n == 1 for n in target_batch)
    sources, dtype = table.shape[-2], xp.dtype(table)
    is_sparse = not sorted_copy and sparse_pays(xp, cotangent, edges, table, summed)
    if not (is_sparse and (shares_targets or target_batch == batch)):
        back, reversed_copy = edges.reversed(), sorted_copy and 3 - sorted_copy
        return gather_reduce(
            xp,
            by_target,
            back,
            sources,
            weights,
            dtype=dtype,
            summed=summed,
            sorted_copy=reversed_copy,
        )
    rows, used = sparse_edges(xp, edges, sources, by_target.shape[-2], batch, shares_targets)
    weights = None if weights is None else sparse.joined(xp, weights, batch)
    by_target = sparse.joined(xp, by_target, target_batch)
    if edges.are_prepared():
        # Unprepared edges may be summed in another order, and so differ from the dense gradient.
        used = used.prepared(xp, rows.count, by_target.shape[0], xp.dtype(edges.source.prepared[0]))
    small = gather_reduce(xp, by_target, used.reversed(), rows.count, weights, dtype=dtype)
    return rows.spread(small)


class _GatherReduce(Primitive):
    """Reduces weighted rows of `table [V, D]` by target. For a sum, this is SpMM.

        out[s, d] = reduce over edges e into s of weights[e, head of d] * table[source[e], d]

    `weights` is `[N, H]` and `out` is `[S, D]`. The weights' dtype is at least as wide as the
    table's, and is the result's by default.

    Prepared weights are stored twice in one array (see `sorted_twice`). `kept_half`, so named in
    saved programs, then says which copy, 1 or 2, is sorted by this call's targets; it is 0 for
    ordinary weights. Either copy gives the same result, so each gets half of the gradient.
    """

    name = "gather_reduce"
    version = 2
    operands = {
        "table": TABLE,
        "source": SOURCE,
        "target": TARGET,
        "weights": replace(BY_ROW, optional=True),
    }
    outputs = {"out": BY_SEGMENT}
    params = {
        "segments": SIZE,
        "reduce": Param(Type.TEXT, "sum"),
        "fill": OPTIONAL_FILL,
        "dtype": DTYPE,
        "kept_half": Param(Type.INT, 0),
        "ties_with_zero": OFF,  # For the VJP of a min or max: see `contract_winners`.
    }

    def results(self, call: Call) -> list[Spec]:
        like = call.table if call.weights is None else call.weights
        return [Spec((call.segments, call.table.shape[-1]), call.dtype or like.dtype)]

    def degree(self, params: Mapping[str, Any]) -> Degree:
        return Degree.MULTILINEAR if params["reduce"] in ("sum", "mean") else Degree.NONLINEAR

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        table, weights, edges, g = call.table, call.weights, EdgeEnds.of(xp, call), cotangents[0]
        gradients = {}
        if call.reduce in ("min", "max"):
            winners = _Winners.of_reduction(xp, call, edges)
            if "table" in wanted:
                gradients["table"] = winners.by_source(g, wanted["table"])
            if "weights" in wanted:
                gradients["weights"] = winners.contract(table, g, None, summed=wanted["weights"])
            return _for_kept_weights(xp, call, gradients)
        if call.reduce == "mean":
            g, edges = _divided_by_counts(xp, g, edges, table.shape[-2])
        if "table" in wanted:
            scales = None if weights is None else weights_for(xp, g, weights)
            gradients["table"] = sum_by_source(
                xp, g, g, edges, table, scales, wanted["table"], call.kept_half
            )
        if "weights" in wanted:
            gradients["weights"] = gather_dot(
                xp, table, g, edges, weights.shape[-1], wanted["weights"]
            )
        return _for_kept_weights(xp, call, gradients)

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        winners = _Winners.of_reduction(xp, call, EdgeEnds.of(xp, call))
        winners = winners._replace(ties_with_zero=False)
        weights_tangent = _by_edge(xp, call, tangents.get("weights"))
        pairs = [(tangents.get("table"), winners.weights), (winners.table, weights_tangent)]
        given = [(x, w) for x, w in pairs if x is not None and w is not None]
        return [add(*(winners.contract(x, None, w) for x, w in given))]


def _by_edge(xp: AnyBackend, call: Call, weights: Tensor | None) -> Tensor | None:
    """Returns a call's weights, or their tangent, in the original order of the edges."""
    if weights is None or not call.kept_half:
        return weights
    return unsorted(xp, weights, *_orders_like(xp, call, weights))


def _orders_like(xp: AnyBackend, call: Call, x: Tensor) -> list[Tensor]:
    """The orders of the two halves of prepared weights, with as many batch axes as `x` has."""
    by_end = call.target.prepared[0], call.source.prepared[0]
    orders = [xp.broadcast_to(y, (*[1] * (x.ndim - 1 - y.ndim), *y.shape)) for y in by_end]
    return orders if call.kept_half == 1 else orders[::-1]


def _for_kept_weights(xp: AnyBackend, call: Call, gradients: dict[str, Tensor]) -> ByOperand:
    if not call.kept_half or (g := gradients.get("weights")) is None:
        return gradients
    return gradients | {"weights": sorted_twice(xp, g * 0.5, *_orders_like(xp, call, g))}


def _divided_by_counts(
    xp: AnyBackend, x: Tensor, edges: EdgeEnds, sources: Size
) -> tuple[Tensor, EdgeEnds]:
    """Divides each target's row of `x` by its number of live edges, for the gradient of a mean.

    If few targets are used, only their rows are kept, and the edges are renumbered to match.
    """
    is_by_ids = edges.target.kind == "ids" and not edges.are_prepared()
    if is_by_ids and sparse.has_few_used(xp, edges.target, x.shape[-2]):
        ids, used = sparse.renumbered(xp, edges.target, x.shape[-2])
        x, edges = gather_rows(xp, x, used, used.array.shape[-1]), EdgeEnds(edges.source, ids)
    # In half precision, the quotient would be rounded, perhaps to 0, before it is summed.
    x = widened(xp, x)
    return x * inverse_counts(xp, edges.counts(xp, sources, x.shape[-2]), x), edges


class _GatherDot(Multilinear):
    """SDDMM: a dot product for each edge and head, of `a [V, D]` and `b [S, D]`.

    out[e, h] = sum over columns d of head h of a[source[e], d] * b[target[e], d]    [N, H]
    """

    name = "gather_dot"
    operands = {
        "a": TABLE,
        "source": SOURCE,
        "target": TARGET,
        "b": replace(TABLE, space="segments"),
    }
    outputs = {"out": BY_ROW}
    params = {"heads": SIZE}

    def results(self, call: Call) -> list[Spec]:
        return [
            Spec((call.source.array.shape[-1], call.heads), promoted(call.a.dtype, call.b.dtype))
        ]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        a, b, edges, g, gradients = call.a, call.b, EdgeEnds.of(xp, call), cotangents[0], {}
        if "a" in wanted:
            gradients["a"] = sum_by_source(xp, g, b, edges, a, g, wanted["a"])
        if "b" in wanted:
            gradients["b"] = sum_by_source(xp, g, a, edges.reversed(), b, g, wanted["b"])
        return gradients


class _GatherAdd(Linear):
    """Adds those that are given of `a [V, D]`, `b [S, D]` and `rows [N, D]`, on prepared edges.

    out[e] = a[source[e]] + b[target[e]] + rows[e], or 0 for padding    [N, D]
    """

    name = "gather_add"
    operands = {
        "source": Grouped(),
        "target": Grouped(),
        "a": Operand(2, Layout.ROWS, optional=True),
        "b": Operand(2, Layout.ROWS, optional=True),
        "rows": Operand(2, Layout.ROWS, optional=True),
    }
    outputs = {"out": Operand(2)}
    params = {"sources": SIZE, "segments": SIZE}

    def results(self, call: Call) -> list[Spec]:
        given = [x for x in (call.a, call.b, call.rows) if x is not None]
        dtype = given[0].dtype
        for x in given[1:]:
            dtype = promoted(dtype, x.dtype)
        return [Spec((call.source.array.shape[-1], given[0].shape[-1]), dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        g, gradients = cotangents[0], {}
        if "a" in wanted:
            gradients["a"] = sum_reads(xp, g, call.source, call.sources, wanted["a"])
        if "b" in wanted:
            gradients["b"] = sum_reads(xp, g, call.target, call.segments, wanted["b"])
        if "rows" in wanted:
            arguments = call.with_(a=None, b=None, rows=g, summed=wanted["rows"])
            gradients["rows"] = xp.bind(self, **arguments)[0]
        return gradients


def _factor(layout: Layout, *spaces: str) -> Operand:
    return Operand(2, layout, Chosen("free", spaces))


class _ContractWinners(Primitive):
    """The derivatives of `gather_reduce`'s min and max, of every order.

    The *winners* of a target's column are the edges that hold its extreme. Let `share[e, d]` be
    `1 / (number of winners)` for a winner, and 0 otherwise. Consider

        L = sum over e, d of share[e, d] * x[source[e], d] * y[target[e], d] * w[e, head of d]

    for the factors `x [V, D]`, `y [S, D]` and `w [N, H]`. The result is the gradient of L with
    respect to factor number `free`. `first` and `second` are the other two, in order.

    With `ties_with_zero`, an extreme of 0 counts one more winner than it has.
    """

    name = "contract_winners"
    operands = {
        "table": TABLE,
        "source": SOURCE,
        "target": Grouped(into="segments"),
        "weights": BY_ROW,
        "first": _factor(Layout.TABLE, "segments", "sources", "sources"),
        "second": _factor(Layout.ROWS, "rows", "rows", "segments"),
    }
    outputs = {"out": _factor(Layout.PACKED, "sources", "segments", "rows")}
    params = {"segments": SIZE, "largest": FLAG, "free": INT, "ties_with_zero": OFF}
    linear_in = ("first", "second")

    def results(self, call: Call) -> list[Spec]:
        table = call.table
        shapes = table.shape[-2:], (call.segments, table.shape[-1]), call.weights.shape[-2:]
        return [Spec(shapes[call.free], (call.weights if call.free else table).dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        winners, g = _Winners.of_contraction(xp, call), cotangents[0]
        # The winners are piecewise constant, so these gradients are 0.
        flat = {"table": call.table, "weights": call.weights}
        gradients = {name: zero_gradient(xp, x) for name, x in flat.items() if name in wanted}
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
    edges: EdgeEnds
    segments: Size
    largest: bool
    ties_with_zero: bool

    @staticmethod
    def of_reduction(xp: AnyBackend, call: Call, edges: EdgeEnds) -> _Winners:
        table, weights = call.table, _by_edge(xp, call, call.weights)
        if weights is None:
            shape = (*[1] * (table.ndim - 2), call.source.array.shape[-1], 1)
            weights = xp.full(shape, 1, table.dtype, table)
        largest = call.reduce == "max"
        return _Winners(xp, table, weights, edges, call.segments, largest, call.ties_with_zero)

    @staticmethod
    def of_contraction(xp: AnyBackend, call: Call) -> _Winners:
        edges, rule = EdgeEnds.of(xp, call), (call.largest, call.ties_with_zero)
        return _Winners(xp, call.table, call.weights, edges, call.segments, *rule)

    def by_source(self, g: Tensor, summed: tuple[int, ...]) -> Tensor:
        """The gradient of the table, from that of the reduction."""
        xp, table, batch = self.xp, self.table, g.shape[:-2]
        is_shared = all(xp.is_static(n) and n == 1 for n in table.shape[:-2])
        if not (is_shared and sparse_pays(xp, g, self.edges, table, summed)):
            return self.contract(None, g, self.weights, summed=summed)
        rows, edges = sparse_edges(xp, self.edges, table.shape[-2], self.segments, batch)
        table = gather_rows(xp, table.reshape(table.shape[-2:]), rows.used, rows.count)
        g, weights = sparse.joined(xp, g, batch), sparse.joined(xp, self.weights, batch)
        small = self._replace(table=table, weights=weights, edges=edges, segments=g.shape[0])
        return rows.spread(small.contract(None, g, weights))

    def contract(self, *factors: Tensor | None, summed: tuple[int, ...] = ()) -> Tensor:
        """Calls `contract_winners` with the three factors, of which the free one is None."""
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
            ties_with_zero=self.ties_with_zero,
            free=[x is None for x in factors].index(True),
            summed=summed,
        )[0]


GATHER_REDUCE, GATHER_DOT, CONTRACT_WINNERS = _GatherReduce(), _GatherDot(), _ContractWinners()
GATHER_ADD = _GatherAdd()


def weights_for(xp: AnyBackend, table: Tensor, weights: Tensor) -> Tensor:
    """Casts `weights` to the dtype of their products with `table`, so the table needs no cast."""
    if weights.dtype == table.dtype:
        return weights
    return xp.cast(weights, promoted(table.dtype, weights.dtype))


def gather_reduce(
    xp: AnyBackend,
    table: Tensor,
    edges: EdgeEnds,
    segments: Size,
    weights: Tensor | None = None,
    reduce: str = "sum",
    fill: float | None = 0,
    dtype: str | None = None,
    summed: tuple[int, ...] = (),
    sorted_copy: int = 0,
) -> Tensor:
    """Reduces `[V, D]` to `[segments, D]`. `weights` is `[N, H]`, for H equal blocks of columns.

    A sum or mean of floats can be returned in another `dtype`, if that is no wider than the dtype
    in which it accumulates.
    """
    if xp.dtype(table) in COMPLEX_PARTS and fill is not None and fill != 0:
        counts = edges.by_ids(xp).counts(xp, table.shape[-2], segments)
        return with_real_fill(
            xp, gather_reduce(xp, table, edges, segments, reduce=reduce), counts, fill
        )
    return xp.bind(
        GATHER_REDUCE,
        table=table,
        source=edges.source,
        target=edges.target,
        weights=weights,
        segments=segments,
        reduce=reduce,
        fill=fill,
        dtype=dtype,
        kept_half=sorted_copy,
        summed=summed,
    )[0]


def gather_dot(
    xp: AnyBackend, a: Tensor, b: Tensor, edges: EdgeEnds, heads: Size, summed: tuple[int, ...] = ()
) -> Tensor:
    """[N, heads]: for each edge and head, the dot product of a[source] and b[target]."""
    source, target = edges
    return xp.bind(GATHER_DOT, a=a, source=source, target=target, b=b, heads=heads, summed=summed)[
        0
    ]


def gather_add(
    xp: AnyBackend, edges: EdgeEnds, a: Tensor | None, b: Tensor | None, rows: Tensor | None
) -> Tensor:
    """[N, D]: a[source] + b[target] + rows on prepared edges. At least one must be given."""
    source, target = edges
    sizes = {"sources": source.prepared_segments(), "segments": target.prepared_segments()}
    return xp.bind(GATHER_ADD, a=a, source=source, target=target, b=b, rows=rows, **sizes)[0]
