"""Sorting rows by segment and by value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import (
    FILL,
    OFF,
    SIZE,
    TEXT,
    VECTOR,
    Call,
    Grouped,
    Layout,
    Operand,
    Param,
    Spec,
    Type,
)
from ops_core._grouping import Grouping
from ops_core._primitive import (
    BY_SEGMENT,
    GROUPING,
    ByOperand,
    Derivatives,
    Primitive,
    Reads,
    Wanted,
)
from ops_core._primitives.segment import reduce

# These kernels lay all segments' rows end to end, so a batch's elements have to stay apart.
_APART = Grouped(attribute="keys")


class _GroupBy(Primitive):
    name = "group_by"
    operands = {"grouping": _APART}
    outputs = {"order": VECTOR, "offsets": VECTOR}
    params = {"segments": SIZE}

    def results(self, call: Call) -> list[Spec]:
        ids = call.grouping.array
        return [Spec((ids.shape[-1],), ids.dtype), Spec((call.segments + 1,), ids.dtype)]


class _InvertPermutation(Primitive):
    name = "invert_permutation"
    operands = {"order": VECTOR}
    outputs = {"out": VECTOR}
    params = {"name": TEXT}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.order.shape[-1],), call.order.dtype)]


class _SegmentArgsort(Primitive):
    name = "segment_argsort"
    operands = {"data": Operand(1, Layout.TABLE), "grouping": GROUPING}
    outputs = {"out": VECTOR}
    params = {"segments": SIZE, "descending": OFF}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.data.shape[-1],), call.grouping.array.dtype)]


def _flat(x: Tensor) -> Tensor:
    """[S, k] as [S * k]."""
    return x.reshape((*x.shape[:-2], x.shape[-2] * x.shape[-1]))


class _SegmentTopk(Primitive):
    name = "segment_topk"
    operands = {"data": Operand(1, Layout.TABLE, space="rows"), "grouping": GROUPING}
    outputs = {"values": BY_SEGMENT, "winners": replace(BY_SEGMENT, holds_row_numbers=True)}
    params = {"segments": SIZE, "k": SIZE, "largest": Param(Type.FLAG, True), "fill": FILL}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.segments, call.k), x.dtype) for x in (call.data, call.grouping.array)]

    def reads(self, params: Mapping[str, Any]) -> Reads:
        return Reads(operands=False, results=True)

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        winners = Grouping(_flat(call.results[1]), "ids", "segment_topk: rows")
        g, rows = _flat(cotangents[0])[..., None], call.data.shape[-1]
        return {"data": reduce.sum_rows(xp, g, winners, rows, wanted["data"])[..., 0]}

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        rows = call.results[1]
        winners = Grouping(_flat(rows), "ids", "segment_topk: rows")
        picked = reduce.gather_rows(
            xp, tangents["data"][..., None], winners, winners.array.shape[-1]
        )
        return [picked.reshape((*picked.shape[:-2], *rows.shape[-2:]))]


class _JaggedUnique(Primitive):
    name = "jagged_unique"
    operands = {"values": VECTOR, "grouping": _APART}
    outputs = {"out": VECTOR, "out_offsets": VECTOR, "inverse": VECTOR}
    params = {"capacity": SIZE, "capacity_name": TEXT, "fill": Param(Type.SCALAR, 0)}

    def results(self, call: Call) -> list[Spec]:
        values, offsets = call.values, call.grouping.array
        return [
            Spec((call.capacity,), values.dtype),
            Spec((offsets.shape[-1],), offsets.dtype),
            Spec((values.shape[-1],), offsets.dtype),
        ]


GROUP_BY, INVERT_PERMUTATION = _GroupBy(), _InvertPermutation()
SEGMENT_ARGSORT, SEGMENT_TOPK, JAGGED_UNIQUE = _SegmentArgsort(), _SegmentTopk(), _JaggedUnique()


def group_rows(xp: AnyBackend, ids: Grouping, segments: Size) -> Sequence[Tensor]:
    """(order [N], offsets [segments + 1]): a stable sort by id, with slack last."""
    if ids.prepared:
        # Copies, as the caller may change them.
        return [xp.cast(x, ids.array.dtype) + 0 for x in ids.prepared[:2]]
    return xp.bind(GROUP_BY, grouping=ids, segments=segments)


def invert(xp: AnyBackend, order: Tensor, name: str) -> Tensor:
    return xp.bind(INVERT_PERMUTATION, order=order, name=name)[0]
