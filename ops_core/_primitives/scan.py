"""Running sums and linear recurrences within segments."""

from __future__ import annotations

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._keys import KEY_PARAMS, Keys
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


class _SegmentCumsum(Primitive):
    name = "segment_cumsum"
    rank = 2
    params = KEY_PARAMS | {"segments": Param.SIZE, "exclusive": Param.FLAG, "reverse": Param.FLAG}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec(operands[0].shape[-2:], operands[0].dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        params = {**node.params, "reverse": not node.params["reverse"]}
        return xp.bind(self, cotangents[0], node.operands[1], **params)


class _SegmentRecurrence(Primitive):
    name = "segment_recurrence"
    rank = 2
    params = KEY_PARAMS | {"segments": Param.SIZE, "start": Param.INT, "reverse": Param.FLAG}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec(operands[0].shape[-2:], operands[0].dtype)]

    def reads(self, params: Params) -> Reads:
        return Reads(results=True)

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        params = {**node.params, "start": 0, "reverse": not node.params["reverse"]}
        (adjoint,) = xp.bind(self, cotangents[0], *node.operands[1:], **params)
        return [adjoint, adjoint * node.results[0] if wanted[1] else None]

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        terms = add(tangents[0], None if tangents[1] is None else tangents[1] * node.results[0])
        return xp.bind(self, terms, *node.operands[1:], **{**node.params, "start": 0})


SEGMENT_CUMSUM, SEGMENT_RECURRENCE = _SegmentCumsum(), _SegmentRecurrence()


def product_of_others(xp: AnyBackend, data: Tensor, keys: Keys, segments: Size) -> Tensor:
    """For each row, the product of the other rows of its segment. Slack has 0."""
    zeros = xp.full(data.shape, 0, data.dtype, data)
    params = {**keys.params(), "segments": segments, "start": 1}
    (before,) = xp.bind(SEGMENT_RECURRENCE, zeros, data, keys.array, **params, reverse=False)
    (after,) = xp.bind(SEGMENT_RECURRENCE, zeros, data, keys.array, **params, reverse=True)
    return before * after
