"""Padding segments to one length and, its transpose, taking the padding off."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import (
    FILL,
    OFF,
    SIZE,
    TEXT,
    VECTOR,
    Call,
    Operand,
    Spec,
)
from ops_core._primitive import (
    ByOperand,
    Derivatives,
    Linear,
    Wanted,
)

# None, or each slot's segment and each segment's slot, in which -1 stands for none.
_MAPS = Operand(1, many=True)
_PARAMS = {"name": TEXT, "is_capacity": OFF, "right": OFF, "fill": FILL}


class _PadRows(Linear):
    """[N, D] to [slots, length, D]."""

    name = "pad_rows"
    operands = {"values": Operand(2), "offsets": VECTOR, "maps": _MAPS}
    outputs = {"padded": Operand(3)}
    params = _PARAMS | {"length": SIZE}

    def results(self, call: Call) -> list[Spec]:
        slots = call.maps[0].shape[-1] if call.maps else call.offsets.shape[-1] - 1
        return [Spec((slots, call.length, call.values.shape[-1]), call.values.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        rows, summed = call.values.shape[-2], wanted["values"]
        (g,) = xp.bind(UNPAD_ROWS, padded=cotangents[0], rows=rows, summed=summed, **_places(call))
        return {"values": g}


class _UnpadRows(Linear):
    """[slots, length, D] to [rows, D]."""

    name = "unpad_rows"
    operands = {"padded": Operand(3), "offsets": VECTOR, "maps": _MAPS}
    outputs = {"values": Operand(2)}
    params = _PARAMS | {"rows": SIZE}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.rows, call.padded.shape[-1]), call.padded.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        length, summed = call.padded.shape[-2], wanted["padded"]
        (g,) = xp.bind(
            PAD_ROWS, values=cotangents[0], length=length, summed=summed, **_places(call)
        )
        return {"padded": g}


def _places(call: Call) -> dict[str, Any]:
    return {"offsets": call.offsets, "maps": call.maps, "name": call.name, "right": call.right}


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
    """`layout` is the offsets, and then any maps."""
    return xp.bind(
        PAD_ROWS,
        values=values,
        offsets=layout[0],
        maps=list(layout[1:]),
        name=name,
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
    """`layout` is the offsets, and then any maps."""
    return xp.bind(
        UNPAD_ROWS,
        padded=padded,
        offsets=layout[0],
        maps=list(layout[1:]),
        name=name,
        is_capacity=is_capacity,
        right=right,
        fill=fill,
        rows=rows,
    )[0]
