"""Reducing rows to segments and, its transpose, copying segments to rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import (
    FILL,
    OFF,
    OPTIONAL_FILL,
    SIZE,
    Call,
    Layout,
    Operand,
    Param,
    Spec,
    Type,
)
from ops_core._grouping import Grouping
from ops_core._integers import OTHER_INTEGERS, AsSigned, limits
from ops_core._primitive import (
    BY_ROW,
    BY_SEGMENT,
    GROUPING,
    ByOperand,
    Degree,
    Derivatives,
    Linear,
    Primitive,
    Wanted,
    add,
)
from ops_core._primitives.shared import sparse
from ops_core._primitives.shared.reciprocal import reciprocal

COMPLEX_PARTS = {"complex64": "float32", "complex128": "float64"}
_SHAREABLE = replace(GROUPING, shareable=True)


class _GatherRows(Linear):
    """Copies each segment's row of `table [S, D]` to its rows. Slack gets `fill`.

    out[i] = table[segment of row i]    [rows, D]
    """

    name = "gather_rows"
    operands = {"table": replace(BY_SEGMENT, layout=Layout.TABLE), "grouping": _SHAREABLE}
    outputs = {"out": BY_ROW}
    params = {"rows": SIZE, "fill": FILL}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.rows, call.table.shape[-1]), call.table.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        g, segments = cotangents[0], call.table.shape[-2]
        return {"table": sum_reads(xp, g, call.grouping, segments, wanted["table"])}


class _SegmentCount(Primitive):
    """Counts the rows of each segment, as `[S]`."""

    name = "segment_count"
    operands = {"grouping": GROUPING}
    outputs = {"out": Operand(1, space="segments")}
    params = {"rows": SIZE, "segments": SIZE}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.segments,), call.grouping.array.dtype)]


class _SegmentReduce(Primitive):
    """Reduces `data [N, D]` once for each name in `reduce`, a list such as "sum,max".

        out[s] = reduce over the rows i of segment s of data[i]    [S, D]

    An empty segment gets `fill` if that is given. Variance and standard deviation divide by the
    count minus `correction`.
    """

    name = "segment_reduce"
    operands = {"data": BY_ROW, "grouping": _SHAREABLE}
    outputs = {"out": replace(BY_SEGMENT, many=True)}
    params = {
        "segments": SIZE,
        "reduce": Param(Type.TEXT, "sum"),
        "fill": OPTIONAL_FILL,
        "correction": Param(Type.SCALAR, 0),
        "ties_with_zero": OFF,  # For the VJP of a min or max: see `share_among_winners`.
    }

    def results(self, call: Call) -> list[Spec]:
        spec = Spec((call.segments, call.data.shape[-1]), call.data.dtype)
        return [spec] * (call.reduce.count(",") + 1)

    def degree(self, params: Mapping[str, Any]) -> Degree:
        return Degree.LINEAR if params["reduce"] in ("sum", "mean") else Degree.NONLINEAR

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        if call.reduce not in ("sum", "min", "max"):  # Kernels skip unused segments by themselves.
            call, cotangents = _on_used_segments(xp, call, cotangents)
        pairs = [
            (reduction, g)
            for reduction, g in zip(Reduction.each(xp, call), cotangents)
            if g is not None
        ]
        if "," not in call.reduce:
            return {"data": pairs[0][0].vjp(pairs[0][1], wanted["data"])}
        # Not every rule can sum over the batch, and the terms need one shape to be added, so none
        # of them sums here.
        return {"data": add(*(widened(xp, reduction.vjp(g, ())) for reduction, g in pairs))}

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        return [reduction.jvp(tangents["data"]) for reduction in Reduction.each(xp, call)]


def _on_used_segments(
    xp: AnyBackend, call: Call, cotangents: Derivatives
) -> tuple[Call, Derivatives]:
    """If few segments have rows, restricts a reduction and its cotangents to just those."""
    if not sparse.has_few_used(xp, call.grouping, call.segments):
        return call, cotangents
    (ids, used), count = sparse.renumbered(xp, call.grouping, call.segments), call.data.shape[-2]
    picked = [None if g is None else gather_rows(xp, g, used, count) for g in cotangents]
    return Call(call.with_(grouping=ids, segments=count)), picked


class Reduction:
    """The derivatives of one result of `segment_reduce`. A subclass says which `names` it is for.

    The subclasses for nonlinear reductions are in the modules of the kernels that they call. Those
    modules import this one, to sum and gather rows.
    """

    _by_name: ClassVar[dict[str, type[Reduction]]] = {}

    def __init_subclass__(cls, names: Sequence[str]) -> None:
        cls._by_name.update(dict.fromkeys(names, cls))

    def __init__(self, xp: AnyBackend, call: Call, name: str) -> None:
        self.xp, self.name = xp, name
        self.data, self.grouping = call.data, call.grouping
        self.rows, self.segments = self.data.shape[-2], call.segments
        self.correction, self.ties_with_zero = call.correction, call.ties_with_zero

    @classmethod
    def each(cls, xp: AnyBackend, call: Call) -> list[Reduction]:
        return [cls._by_name[name](xp, call, name) for name in call.reduce.split(",")]

    def vjp(self, cotangent: Tensor, summed: tuple[int, ...]) -> Tensor:
        raise NotImplementedError

    def jvp(self, tangent: Tensor) -> Tensor:
        raise NotImplementedError

    def gather(self, table: Tensor, summed: tuple[int, ...] = ()) -> Tensor:
        return gather_rows(self.xp, table, self.grouping, self.rows, summed)

    def sum(self, rows: Tensor) -> Tensor:
        return sum_rows(self.xp, rows, self.grouping, self.segments)

    def inverse_counts(self, like: Tensor, correction: float | None = None) -> Tensor:
        counts = count_rows(self.xp, self.grouping, self.rows, self.segments)
        return inverse_counts(self.xp, counts, like, correction)


class _SumOrMean(Reduction, names=("sum", "mean")):
    """These rules never read the data's values, which a linear call does not save."""

    def vjp(self, cotangent: Tensor, summed: tuple[int, ...]) -> Tensor:
        if self.name == "mean":
            wide = widened(self.xp, cotangent)
            cotangent = self.xp.cast(wide * self.inverse_counts(wide), cotangent.dtype)
        return self.gather(cotangent, summed)

    def jvp(self, tangent: Tensor) -> Tensor:
        return reduce_rows(self.xp, tangent, self.grouping, self.segments, self.name, 0)[0]


GATHER_ROWS, SEGMENT_COUNT, SEGMENT_REDUCE = _GatherRows(), _SegmentCount(), _SegmentReduce()


def gather_rows(
    xp: AnyBackend, table: Tensor, grouping: Grouping, rows: Size, summed: tuple[int, ...] = ()
) -> Tensor:
    """[S, D] to [rows, D]: each row gets its segment's, and slack gets 0."""
    return xp.bind(GATHER_ROWS, table=table, grouping=grouping, rows=rows, summed=summed)[0]


def count_rows(xp: AnyBackend, grouping: Grouping, rows: Size, segments: Size) -> Tensor:
    return xp.bind(SEGMENT_COUNT, grouping=grouping, rows=rows, segments=segments)[0]


def inverse_counts(
    xp: AnyBackend, counts: Tensor, like: Tensor, correction: float | None = None
) -> Tensor:
    """`1 / (count - correction)` as `[S, 1]`, or 0 for a segment with too few rows or none."""
    counts = counts[..., None]
    freedom = xp.cast(counts, COMPLEX_PARTS.get(xp.dtype(like), like.dtype))
    if correction is not None:
        freedom = freedom - correction
        freedom = xp.where((freedom > 0) & (counts > 0), freedom, 0)
    return xp.cast(reciprocal(xp, freedom), like.dtype)


def with_real_fill(xp: AnyBackend, result: Tensor, counts: Tensor, fill: float) -> Tensor:
    """Fills a complex result's empty segments. A kernel would write the fill to both parts."""
    return xp.where(counts[..., None] == 0, fill, result)


def reduce_rows(
    xp: AnyBackend,
    data: Tensor,
    grouping: Grouping,
    segments: Size,
    reduce: str,
    fill: float | None = None,
    correction: float = 0,
) -> Sequence[Tensor]:
    """[N, D] to [segments, D] for each name in `reduce`. Bools are summed as int32."""
    dtype = xp.dtype(data)
    if dtype == "bool":
        numbers = reduce_rows(xp, xp.cast(data, "int32"), grouping, segments, reduce, fill)
        return [
            y > 0 if name in ("min", "max") else y for name, y in zip(reduce.split(","), numbers)
        ]
    if dtype in OTHER_INTEGERS:
        return [_as_signed(xp, data, grouping, segments, name, fill) for name in reduce.split(",")]
    if dtype in COMPLEX_PARTS and fill is not None and fill != 0:
        counts = count_rows(xp, grouping, data.shape[-2], segments)
        return [
            with_real_fill(xp, y, counts, fill)
            for y in reduce_rows(xp, data, grouping, segments, reduce)
        ]
    return xp.bind(
        SEGMENT_REDUCE,
        data=data,
        grouping=grouping,
        segments=segments,
        reduce=reduce,
        fill=fill,
        correction=correction,
    )


def _as_signed(
    xp: AnyBackend, data: Tensor, grouping: Grouping, segments: Size, name: str, fill: float | None
) -> Tensor:
    lowest, highest = limits(xp.dtype(data))
    signed = AsSigned(xp, data, in_order=name in ("min", "max"))
    empty = {"min": highest, "max": lowest, "sum": 0, "prod": 1}[name] if fill is None else fill
    (out,) = reduce_rows(xp, signed.array, grouping, segments, name, signed.scalar(empty))
    return signed.back(out)


def sum_rows(
    xp: AnyBackend, data: Tensor, grouping: Grouping, segments: Size, summed: tuple[int, ...] = ()
) -> Tensor:
    return xp.bind(SEGMENT_REDUCE, data=data, grouping=grouping, segments=segments, summed=summed)[
        0
    ]


def sum_reads(
    xp: AnyBackend, cotangent: Tensor, reads: Grouping, table_rows: Size, summed: tuple[int, ...]
) -> Tensor:
    """`sum_rows` for the gradient of a table, which sums only the used rows if those are few."""
    count, batch = cotangent.shape[-2], cotangent.shape[:-2]
    if reads.kind == "offsets" or not sparse.pays(xp, cotangent, count, table_rows, summed):
        return sum_rows(xp, cotangent, reads, table_rows, summed)
    rows = sparse.UsedRows(xp, reads, table_rows, batch)
    return rows.spread(sum_rows(xp, sparse.joined(xp, cotangent, batch), rows.ids, rows.count))
