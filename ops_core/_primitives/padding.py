"""Padding segments to one length and, its transpose, taking the padding off."""

from __future__ import annotations

from collections.abc import Sequence

from ops_core._backend import AnyBackend, Size, Tensor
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
)

_PARAMS = {"name": Param.TEXT, "is_capacity": Param.FLAG, "right": Param.FLAG, "fill": Param.FILL}


class _PadRows(Primitive):
    name = "pad_rows"
    rank = 2
    params = _PARAMS | {"length": Param.SIZE}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        values, offsets, *maps = operands
        slots = maps[0].shape[-1] if maps else offsets.shape[-1] - 1
        return [Spec((slots, params["length"], values.shape[-1]), values.dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        values, *layout = node.operands
        name, right = node.params["name"], node.params["right"]
        return [unpad_rows(xp, cotangents[0], layout, values.shape[-2], name, right)]


class _UnpadRows(Primitive):
    name = "unpad_rows"
    rank = 3
    params = _PARAMS | {"rows": Param.SIZE}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        padded = operands[0]
        return [Spec((params["rows"], padded.shape[-1]), padded.dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        padded, *layout = node.operands
        name, right = node.params["name"], node.params["right"]
        return [pad_rows(xp, cotangents[0], layout, padded.shape[-2], name, right)]


PAD_ROWS, UNPAD_ROWS = _PadRows(), _UnpadRows()


def pad_rows(
    xp: AnyBackend,
    values: Tensor,
    layout: Sequence[Tensor],
    length: Size,
    name: str,
    right: bool = False,
    fill: float = 0,
) -> Tensor:
    """[N, D] to [slots, length, D].

    `layout` is `[offsets]`, for a slot for each segment, or `[offsets, segment_of_slot,
    slot_of_segment]`, where -1 stands for none.
    """
    return xp.bind(
        PAD_ROWS,
        values,
        *layout,
        name=name,
        is_capacity=False,
        right=right,
        fill=fill,
        length=length,
    )[0]


def unpad_rows(
    xp: AnyBackend,
    padded: Tensor,
    layout: Sequence[Tensor],
    rows: Size,
    name: str,
    right: bool = False,
    fill: float = 0,
    is_capacity: bool = False,
) -> Tensor:
    """[slots, length, D] to [rows, D], for a `layout` as in `pad_rows`."""
    return xp.bind(
        UNPAD_ROWS,
        padded,
        *layout,
        name=name,
        is_capacity=is_capacity,
        right=right,
        fill=fill,
        rows=rows,
    )[0]
