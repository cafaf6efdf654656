"""Copying ranges of rows."""

from __future__ import annotations

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._keys import Keys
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
from ops_core._primitives import reduce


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
        numbers = xp.arange(rows, starts.dtype, starts).reshape((*[1] * (starts.ndim - 1), rows, 1))
        origins = copy_ranges(xp, numbers, starts, offsets, node.params["capacity"], name, -1)
        return [reduce.sum_rows(xp, cotangents[0], Keys(origins[..., 0], "ids", name), rows)]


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


COPY_RANGES, KEYED_SELECT_PLAN = _CopyRanges(), _KeyedSelectPlan()


def copy_ranges(
    xp: AnyBackend,
    values: Tensor,
    starts: Tensor,
    offsets: Tensor,
    capacity: Size,
    name: str,
    fill: float = 0,
) -> Tensor:
    """[N, D] to [capacity, D], whose segment `r` is the rows of `values` from `starts[r]` on."""
    return xp.bind(COPY_RANGES, values, starts, offsets, capacity=capacity, fill=fill, name=name)[0]
