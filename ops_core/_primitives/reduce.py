"""Reducing rows to segments and, its transpose, copying segments to rows."""

from __future__ import annotations

from collections.abc import Sequence

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._keys import KEY_PARAMS, Keys, keys_of
from ops_core._primitive import (
    Degree,
    Derivatives,
    Node,
    Operands,
    Param,
    Params,
    Primitive,
    Reads,
    Spec,
    Wanted,
    add,
)
from ops_core._primitives import reduce_rules


class _GatherRows(Primitive):
    name = "gather_rows"
    rank = 2
    params = KEY_PARAMS | {"rows": Param.SIZE}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        table = operands[0]
        return [Spec((params["rows"], table.shape[-1]), table.dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        return [sum_rows(xp, cotangents[0], keys_of(node, 1), node.operands[0].shape[-2])]


class _SegmentCount(Primitive):
    name = "segment_count"
    rank = 1
    params = KEY_PARAMS | {"rows": Param.SIZE, "segments": Param.SIZE}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec((params["segments"],), operands[0].dtype)]


class _SegmentReduce(Primitive):
    name = "segment_reduce"
    rank = 2
    params = KEY_PARAMS | {
        "segments": Param.SIZE,
        "reduce": Param.TEXT,
        "has_fill": Param.FLAG,
        "fill": Param.FILL,
        "correction": Param.SCALAR,
    }

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        data = operands[0]
        spec = Spec((params["segments"], data.shape[-1]), data.dtype)
        return [spec] * (params["reduce"].count(",") + 1)

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR if params["reduce"] in ("sum", "mean") else Degree.NONLINEAR

    def reads(self, params: Params) -> Reads:
        return Reads(results="std" in params["reduce"])

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        pairs = zip(reduce_rules.reductions(xp, node), cotangents)
        return [add(*(reduction.vjp(g) for reduction, g in pairs if g is not None))]

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        return [reduction.jvp(tangents[0]) for reduction in reduce_rules.reductions(xp, node)]


GATHER_ROWS, SEGMENT_COUNT, SEGMENT_REDUCE = _GatherRows(), _SegmentCount(), _SegmentReduce()


def gather_rows(xp: AnyBackend, table: Tensor, keys: Keys, rows: Size) -> Tensor:
    """[S, D] to [rows, D]: each row gets its segment's, and slack gets 0."""
    return xp.bind(GATHER_ROWS, table, keys.array, keys=keys.kind, keys_name=keys.name, rows=rows)[
        0
    ]


def count_rows(xp: AnyBackend, keys: Keys, rows: Size, segments: Size) -> Tensor:
    return xp.bind(SEGMENT_COUNT, keys.array, **keys.params(), rows=rows, segments=segments)[0]


def reduce_rows(
    xp: AnyBackend,
    data: Tensor,
    keys: Keys,
    segments: Size,
    reduce: str,
    fill: float | None = None,
    correction: float = 0,
) -> Sequence[Tensor]:
    """[N, D] to [segments, D], for each name in the comma-separated `reduce`."""
    return xp.bind(
        SEGMENT_REDUCE,
        data,
        keys.array,
        keys=keys.kind,
        keys_name=keys.name,
        segments=segments,
        reduce=reduce,
        has_fill=fill is not None,
        fill=0 if fill is None else fill,
        correction=correction,
    )


def sum_rows(xp: AnyBackend, data: Tensor, keys: Keys, segments: Size) -> Tensor:
    return reduce_rows(xp, data, keys, segments, "sum")[0]
