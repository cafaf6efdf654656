"""Reducing rows to segments and, its transpose, copying segments to rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import (
    FILL,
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
from ops_core._primitive import (
    BY_ROW,
    BY_SEGMENT,
    GROUPING,
    ByOperand,
    Degree,
    Derivatives,
    Linear,
    Primitive,
    Reads,
    Wanted,
    add,
)
from ops_core._primitives import reduce_rules, sparse

_SHAREABLE = replace(GROUPING, shareable=True)


class _GatherRows(Linear):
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
    name = "segment_count"
    operands = {"grouping": GROUPING}
    outputs = {"out": Operand(1, space="segments")}
    params = {"rows": SIZE, "segments": SIZE}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.segments,), call.grouping.array.dtype)]


class _SegmentReduce(Primitive):
    name = "segment_reduce"
    operands = {"data": BY_ROW, "grouping": _SHAREABLE}
    outputs = {"out": replace(BY_SEGMENT, many=True)}
    params = {
        "segments": SIZE,
        "reduce": Param(Type.TEXT, "sum"),
        "fill": OPTIONAL_FILL,
        "correction": Param(Type.SCALAR, 0),
    }

    def results(self, call: Call) -> list[Spec]:
        spec = Spec((call.segments, call.data.shape[-1]), call.data.dtype)
        return [spec] * (call.reduce.count(",") + 1)

    def degree(self, params: Mapping[str, Any]) -> Degree:
        return Degree.LINEAR if params["reduce"] in ("sum", "mean") else Degree.NONLINEAR

    def reads(self, params: Mapping[str, Any]) -> Reads:
        return Reads(results="std" in params["reduce"])

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        pairs = zip(reduce_rules.reductions(xp, call), cotangents)
        # Not every reduction's rule sums over the batch, and terms have to be alike to be added.
        summed = () if "," in call.reduce else wanted["data"]
        return {"data": add(*(own.vjp(g, summed) for own, g in pairs if g is not None))}

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        return [reduction.jvp(tangents["data"]) for reduction in reduce_rules.reductions(xp, call)]


GATHER_ROWS, SEGMENT_COUNT, SEGMENT_REDUCE = _GatherRows(), _SegmentCount(), _SegmentReduce()


def gather_rows(
    xp: AnyBackend, table: Tensor, grouping: Grouping, rows: Size, summed: tuple[int, ...] = ()
) -> Tensor:
    """[S, D] to [rows, D]: each row gets its segment's, and slack gets 0."""
    return xp.bind(GATHER_ROWS, table=table, grouping=grouping, rows=rows, summed=summed)[0]


def count_rows(xp: AnyBackend, grouping: Grouping, rows: Size, segments: Size) -> Tensor:
    return xp.bind(SEGMENT_COUNT, grouping=grouping, rows=rows, segments=segments)[0]


def reduce_rows(
    xp: AnyBackend,
    data: Tensor,
    grouping: Grouping,
    segments: Size,
    reduce: str,
    fill: float | None = None,
    correction: float = 0,
) -> Sequence[Tensor]:
    """[N, D] to [segments, D], for each name in the comma-separated `reduce`."""
    return xp.bind(
        SEGMENT_REDUCE,
        data=data,
        grouping=grouping,
        segments=segments,
        reduce=reduce,
        fill=fill,
        correction=correction,
    )


def sum_rows(
    xp: AnyBackend, data: Tensor, grouping: Grouping, segments: Size, summed: tuple[int, ...] = ()
) -> Tensor:
    return xp.bind(SEGMENT_REDUCE, data=data, grouping=grouping, segments=segments, summed=summed)[
        0
    ]


def sum_reads(
    xp: AnyBackend, cotangent: Tensor, reads: Grouping, table_rows: Size, summed: tuple[int, ...]
) -> Tensor:
    """`sum_rows`, as the gradient of a table."""
    count, batch = cotangent.shape[-2], cotangent.shape[:-2]
    if reads.kind == "offsets" or not sparse.pays(xp, cotangent, count, table_rows, summed):
        return sum_rows(xp, cotangent, reads, table_rows, summed)
    rows = sparse.UsedRows(xp, reads, table_rows, batch)
    return rows.spread(sum_rows(xp, sparse.joined(xp, cotangent, batch), rows.ids, rows.count))
