"""Copying ranges of rows."""

from __future__ import annotations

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
    widest,
)


class _CopyRanges(Primitive):
    name = "copy_ranges"
    rank = 2
    params = {"capacity": Param.SIZE, "fill": Param.FILL, "name": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        values = operands[0]
        return [Spec((params["capacity"], values.shape[-1]), values.dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        values, starts, offsets = node.operands
        rows, name = values.shape[-2], node.params["name"]
        return xp.bind(SUM_RANGES, cotangents[0], starts, offsets, rows=rows, name=name)


class _SumRanges(Primitive):
    name = "sum_ranges"
    rank = 2
    params = {"rows": Param.SIZE, "name": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        values = operands[0]
        return [Spec((params["rows"], values.shape[-1]), values.dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        values, starts, offsets = node.operands
        name = node.params["name"]
        return [copy_ranges(xp, cotangents[0], starts, offsets, values.shape[-2], name)]


class _KeyedSelectPlan(Primitive):
    name = "keyed_select_plan"
    rank = 1
    params = {
        "rows": Param.SIZE,
        "batch_size": Param.SIZE,
        "capacity": Param.SIZE,
        "selected": Param.SIZE,
    }

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        selected, dtype = params["selected"], widest(*operands)
        starts = Spec((selected,), operands[1].dtype)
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
    return xp.bind(COPY_RANGES, values, starts, offsets, capacity=capacity, fill=fill, name=name)[0]
