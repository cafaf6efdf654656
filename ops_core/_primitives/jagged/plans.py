"""Checking a user's data and working out the offsets of a result, before any row is moved."""

from __future__ import annotations

from ops_core._declaration import (
    LIMIT,
    SIZE,
    TEXT,
    VECTOR,
    Call,
    Param,
    Spec,
    Type,
)
from ops_core._primitive import (
    Primitive,
)

# Without a `capacity`, the result's size is to be read from its offsets.
_PLAN_PARAMS = {"rows": SIZE, "name": TEXT, "capacity": LIMIT, "capacity_name": TEXT}
_RANGES = {"starts": VECTOR, "out_offsets": VECTOR}


class _LengthsToOffsets(Primitive):
    """With `groups`, the offsets of so many equal runs of the lengths."""

    name = "lengths_to_offsets"
    operands = {"lengths": VECTOR}
    outputs = {"out": VECTOR}
    params = {"name": TEXT, "groups": Param(Type.LIMIT, -1)}

    def results(self, call: Call) -> list[Spec]:
        is_plain = type(call.groups) is int and call.groups == -1
        count = call.lengths.shape[-1] if is_plain else call.groups
        return [Spec((count + 1,), call.lengths.dtype)]


class _SelectPlan(Primitive):
    """Gives the ranges for `copy_ranges`."""

    name = "select_plan"
    operands = {"offsets": VECTOR, "indices": VECTOR}
    outputs = _RANGES
    params = _PLAN_PARAMS | {"argument_name": TEXT}

    def results(self, call: Call) -> list[Spec]:
        dtype, count = call.offsets.dtype, call.indices.shape[-1]
        return [Spec((count,), dtype), Spec((count + 1,), dtype)]


class _SlicePlan(Primitive):
    """Gives the ranges for `copy_ranges`, from each one's `length` and `start` in its segment."""

    name = "slice_plan"
    operands = {"offsets": VECTOR, "length": VECTOR, "start": VECTOR}
    outputs = _RANGES
    params = _PLAN_PARAMS | {"argument_name": TEXT}

    def results(self, call: Call) -> list[Spec]:
        dtype, count = call.offsets.dtype, call.offsets.shape[-1]
        return [Spec((count - 1,), dtype), Spec((count,), dtype)]


class _MaskPlan(Primitive):
    """Gives the places and offsets for `compact_rows`."""

    name = "mask_plan"
    operands = {"offsets": VECTOR, "mask": VECTOR}
    outputs = {"places": VECTOR, "out_offsets": VECTOR}
    params = _PLAN_PARAMS

    def results(self, call: Call) -> list[Spec]:
        offsets = call.offsets
        return [Spec((call.rows,), offsets.dtype), Spec((offsets.shape[-1],), offsets.dtype)]


LENGTHS_TO_OFFSETS = _LengthsToOffsets()
SELECT_PLAN, SLICE_PLAN, MASK_PLAN = _SelectPlan(), _SlicePlan(), _MaskPlan()
