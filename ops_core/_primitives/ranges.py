"""Copying ranges of rows."""

from __future__ import annotations

from typing import Any

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import (
    FILL,
    LIMIT,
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
    Primitive,
    Wanted,
    widest,
)


class _Ranges(Linear):
    operands = {"values": Operand(2), "starts": VECTOR, "offsets": VECTOR}
    outputs = {"out": Operand(2)}

    def _transposed(
        self, xp: AnyBackend, other: Primitive, call: Call, **arguments: Any
    ) -> ByOperand:
        ranges = {"starts": call.starts, "offsets": call.offsets, "name": call.name}
        return {"values": xp.bind(other, **ranges, **arguments)[0]}


class _CopyRanges(_Ranges):
    name = "copy_ranges"
    params = {"capacity": SIZE, "fill": FILL, "name": TEXT}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.capacity, call.values.shape[-1]), call.values.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        g, rows, summed = cotangents[0], call.values.shape[-2], wanted["values"]
        return self._transposed(xp, SUM_RANGES, call, values=g, rows=rows, summed=summed)


class _SumRanges(_Ranges):
    name = "sum_ranges"
    params = {"rows": SIZE, "name": TEXT}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.rows, call.values.shape[-1]), call.values.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        g, rows, summed = cotangents[0], call.values.shape[-2], wanted["values"]
        return self._transposed(xp, COPY_RANGES, call, values=g, capacity=rows, summed=summed)


class _KeyedSelectPlan(Primitive):
    name = "keyed_select_plan"
    operands = {"lengths": VECTOR, "offsets": VECTOR, "indices": VECTOR}
    outputs = {"out_lengths": VECTOR, "out_starts": VECTOR, "out_offsets": VECTOR}
    params = {"rows": SIZE, "batch_size": SIZE, "capacity": LIMIT, "selected": SIZE}

    def results(self, call: Call) -> list[Spec]:
        selected, dtype = call.selected, widest(call.lengths, call.offsets, call.indices)
        starts = Spec((selected,), call.offsets.dtype)
        return [Spec((selected,), dtype), starts, Spec((selected + 1,), dtype)]


COPY_RANGES, SUM_RANGES, KEYED_SELECT_PLAN = _CopyRanges(), _SumRanges(), _KeyedSelectPlan()


def copy_ranges(
    xp: AnyBackend,
    values: Tensor,
    starts: Tensor,
    offsets: Tensor,
    capacity: Size,
    name: str,
    fill: float = 0,
) -> Tensor:
    """[N, D] to [capacity, D], whose segment `r` is the rows of `values` from `starts[r]` on.

    For the gradient, ranges that overlap must be the same range.
    """
    return xp.bind(
        COPY_RANGES,
        values=values,
        starts=starts,
        offsets=offsets,
        capacity=capacity,
        fill=fill,
        name=name,
    )[0]
