"""Softmax within segments, and its fused gradient."""

from __future__ import annotations

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._keys import KEY_PARAMS, Keys, keys_of
from ops_core._primitive import (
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
from ops_core._primitives import reduce


class _RowShaped(Primitive):
    rank = 2
    params = KEY_PARAMS | {"segments": Param.SIZE, "log": Param.FLAG}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec(operands[0].shape[-2:], operands[0].dtype)]


class _Softmax(_RowShaped):
    name = "segment_softmax"

    def reads(self, params: Params) -> Reads:
        return Reads(operands=False, results=True)

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        return [_Jacobian(xp, node, node.results[0]).pull_back(cotangents[0])]

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        return [_Jacobian(xp, node, node.results[0]).push_forward(tangents[0])]


class _SoftmaxGradient(_RowShaped):
    """Operands are the softmax `y`, keys, and a cotangent `g`. With T for a segment's total, the
    result is y (g - T(y g)), or for log-softmax g - e^y T(g)."""

    name = "segment_softmax_gradient"

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        at = _Jacobian(xp, node, node.operands[0])
        by_result = None
        if wanted[0]:
            y, g, c = at.wide(at.result), at.wide(node.operands[2]), at.wide(cotangents[0])
            if at.log:
                by_result = -c * xp.exp(y) * at.total(g)
            else:
                by_result = c * (g - at.total(y * g)) - g * at.total(y * c)
        return [by_result, None, at.push_forward(cotangents[0]) if wanted[2] else None]

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        at = _Jacobian(xp, node, node.operands[0])
        by_result = None
        if tangents[0] is not None:
            y, g, dy = at.wide(at.result), at.wide(node.operands[2]), at.wide(tangents[0])
            if at.log:
                by_result = -dy * xp.exp(y) * at.total(g)
            else:
                by_result = dy * (g - at.total(y * g)) - y * at.total(dy * g)
        return [add(by_result, None if tangents[2] is None else at.pull_back(tangents[2]))]


class _Jacobian:
    """The derivative of softmax where it gave `result`."""

    def __init__(self, xp: AnyBackend, node: Node, result: Tensor) -> None:
        self.xp, self.result, self.params = xp, result, node.params
        self.keys, self.log = keys_of(node, 1), node.params["log"]

    def pull_back(self, cotangent: Tensor) -> Tensor:
        operands = self.result, self.keys.array, cotangent
        return self.xp.bind(SOFTMAX_GRADIENT, *operands, **self.params)[0]

    def push_forward(self, tangent: Tensor) -> Tensor:
        if not self.log:
            return self.pull_back(tangent)  # It is symmetric.
        shares, t = self.xp.exp(self.wide(self.result)), self.wide(tangent)
        return self.xp.where(self.total(shares) != 0, t - self.total(shares * t), 0)

    def total(self, x: Tensor) -> Tensor:
        """For each row, the sum of its segment."""
        sums = reduce.sum_rows(self.xp, x, self.keys, self.params["segments"])
        return reduce.gather_rows(self.xp, sums, self.keys, x.shape[-2])

    def wide(self, x: Tensor) -> Tensor:
        """`x` in float32 or wider, with 0 in slack."""
        xp, shape = self.xp, (*[1] * (x.ndim - 2), self.params["segments"], 1)
        is_live = reduce.gather_rows(xp, xp.full(shape, 1, "bool", x), self.keys, x.shape[-2])
        return xp.where(is_live, widened(xp, x), 0)


SOFTMAX, SOFTMAX_GRADIENT = _Softmax(), _SoftmaxGradient()


def softmax(xp: AnyBackend, data: Tensor, keys: Keys, segments: Size, log: bool = False) -> Tensor:
    return xp.bind(SOFTMAX, data, keys.array, **keys.params(), segments=segments, log=log)[0]
