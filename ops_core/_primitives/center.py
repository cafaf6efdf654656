"""Rows less their segment's mean, scaled: the gradient of variance."""

from __future__ import annotations

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._keys import KEY_PARAMS, Keys, keys_of
from ops_core._primitive import (
    Degree,
    Derivatives,
    Node,
    Operands,
    Params,
    Primitive,
    Spec,
    Wanted,
)
from ops_core._primitives import reduce


class _CenterAndScale(Primitive):
    name = "center_and_scale"
    rank = 2
    params = KEY_PARAMS

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec(operands[0].shape[-2:], operands[0].dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.MULTILINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        (data, scales, _), keys = node.operands, keys_of(node, 2)
        return [
            center_and_scale(xp, cotangents[0], scales, keys) if wanted[0] else None,
            covary(xp, data, cotangents[0], keys, scales.shape[-2]) if wanted[1] else None,
        ]


CENTER_AND_SCALE = _CenterAndScale()


def center_and_scale(xp: AnyBackend, data: Tensor, scales: Tensor, keys: Keys) -> Tensor:
    """`scales` is [S, D], in float32 or wider."""
    return xp.bind(CENTER_AND_SCALE, data, scales, keys.array, **keys.params())[0]


def covary(xp: AnyBackend, data: Tensor, other: Tensor, keys: Keys, segments: Size) -> Tensor:
    """Each segment's sum of (data - its mean) * other, in float32 or wider."""
    data = widened(xp, data)
    ones = xp.full((*[1] * (data.ndim - 2), segments, data.shape[-1]), 1, data.dtype, data)
    # A constant drops out of the sum, so centering `other` too only clears its slack.
    other = center_and_scale(xp, widened(xp, other), ones, keys)
    return reduce.sum_rows(xp, center_and_scale(xp, data, ones, keys) * other, keys, segments)
