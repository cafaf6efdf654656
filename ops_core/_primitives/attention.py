"""Attention within segments, and its fused backward pass."""

from __future__ import annotations

from typing import NoReturn

from ops_core._backend import AnyBackend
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
)


class _FirstOrderOnly(Primitive):
    rank = 3
    params = {
        "causal": Param.FLAG,
        "silu": Param.FLAG,
        "has_scale": Param.FLAG,
        "scale": Param.SCALAR,
        "name": Param.TEXT,
        "kv_name": Param.TEXT,
    }

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        _refuse("forward-mode")

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        _refuse("second")


def _refuse(kind: str) -> NoReturn:
    raise NotImplementedError(
        f"jagged_attention has no {kind} derivative; it offers reverse mode, to first order"
    )


class _JaggedAttention(_FirstOrderOnly):
    """The second result holds the softmax's norms. It is for the backward kernel alone."""

    name = "jagged_attention"

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        q, _, v = operands[:3]
        rows, heads = q.shape[-3], q.shape[-2]
        wide = q.dtype if q.dtype.itemsize > 2 else "float32"
        return [Spec((rows, heads, v.shape[-1]), q.dtype), Spec((rows, heads, 2), wide)]

    def reads(self, params: Params) -> Reads:
        return Reads(results=True)

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        operands = (*node.operands, *node.results, cotangents[0])
        return xp.bind(JAGGED_ATTENTION_BACKWARD, *operands, **node.params)


class _JaggedAttentionBackward(_FirstOrderOnly):
    name = "jagged_attention_backward"

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec(x.shape[-3:], x.dtype) for x in operands[:3]]


JAGGED_ATTENTION, JAGGED_ATTENTION_BACKWARD = _JaggedAttention(), _JaggedAttentionBackward()
