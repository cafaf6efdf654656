"""Checking a user's data and working out the offsets of a result, before any row is moved."""

from __future__ import annotations

from ops_core._primitive import Operands, Param, Params, Primitive, Spec

# `capacity` is -1 if the result's size is to be read from its offsets.
_PLAN_PARAMS = {
    "rows": Param.SIZE,
    "name": Param.TEXT,
    "capacity": Param.SIZE,
    "capacity_name": Param.TEXT,
}


class _LengthsToOffsets(Primitive):
    name = "lengths_to_offsets"
    rank = 1
    params = {"name": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        lengths = operands[0]
        return [Spec((lengths.shape[-1] + 1,), lengths.dtype)]


class _SelectPlan(Primitive):
    """Offsets and indices, to the starts and offsets for `copy_ranges`."""

    name = "select_plan"
    rank = 1
    params = _PLAN_PARAMS | {"argument_name": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        dtype, count = operands[0].dtype, operands[1].shape[-1]
        return [Spec((count,), dtype), Spec((count + 1,), dtype)]


class _SlicePlan(Primitive):
    """Offsets, lengths and starts within segments, to the starts and offsets for `copy_ranges`."""

    name = "slice_plan"
    rank = 1
    params = _PLAN_PARAMS | {"argument_name": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        dtype, count = operands[0].dtype, operands[0].shape[-1]
        return [Spec((count - 1,), dtype), Spec((count,), dtype)]


class _MaskPlan(Primitive):
    """Offsets and a mask, to the places and offsets for `compact_rows`."""

    name = "mask_plan"
    rank = 1
    params = _PLAN_PARAMS

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        offsets = operands[0]
        return [Spec((params["rows"],), offsets.dtype), Spec((offsets.shape[-1],), offsets.dtype)]


LENGTHS_TO_OFFSETS = _LengthsToOffsets()
SELECT_PLAN, SLICE_PLAN, MASK_PLAN = _SelectPlan(), _SlicePlan(), _MaskPlan()
