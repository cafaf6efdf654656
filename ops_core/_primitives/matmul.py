"""Matrix products by segment. Each one's derivatives are made of the two."""

from __future__ import annotations

from ops_core._backend import AnyBackend, Tensor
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
    add,
)
from ops_core._primitives import reduce


class _JaggedMatmul(Primitive):
    name = "jagged_matmul"
    rank = 2
    params = {"transposed": Param.FLAG, "has_bias": Param.FLAG, "name": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        values, _, weights = operands[:3]
        width = weights.shape[-2 if params["transposed"] else -1]
        return [Spec((values.shape[-2], width), values.dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.NONLINEAR if params["has_bias"] else Degree.MULTILINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        values, offsets, weights = node.operands[:3]
        g, transposed, name = cotangents[0], node.params["transposed"], node.params["name"]
        gradients: list[Tensor | None] = [None] * len(wanted)
        if wanted[0]:
            gradients[0] = matmul(xp, g, offsets, weights, name, not transposed)
        if wanted[2]:
            x, y = (g, values) if transposed else (values, g)
            gradients[2] = outer(xp, x, y, offsets, name)
        if node.params["has_bias"] and wanted[3]:
            gradients[3] = reduce.sum_rows(xp, g, Keys(offsets, "offsets", name), weights.shape[-3])
        return gradients

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        if not node.params["has_bias"]:
            return super().jvp(xp, node, tangents)
        values, offsets, weights, _ = node.operands
        d_values, _, d_weights, d_bias = tangents
        transposed, name = node.params["transposed"], node.params["name"]
        terms = [
            matmul(xp, x, offsets, w, name, transposed)
            for x, w in ((d_values, weights), (values, d_weights))
            if x is not None and w is not None
        ]
        if d_bias is not None:
            keys = Keys(offsets, "offsets", name)
            terms.append(reduce.gather_rows(xp, d_bias, keys, values.shape[-2]))
        return [add(*terms)]


class _JaggedOuter(Primitive):
    name = "jagged_outer"
    rank = 2
    params = {"name": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        x, y, offsets = operands
        return [Spec((offsets.shape[-1] - 1, x.shape[-1], y.shape[-1]), x.dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.MULTILINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        x, y, offsets = node.operands
        g, name = cotangents[0], node.params["name"]
        return [
            matmul(xp, y, offsets, g, name, transposed=True) if wanted[0] else None,
            matmul(xp, x, offsets, g, name) if wanted[1] else None,
        ]


JAGGED_MATMUL, JAGGED_OUTER = _JaggedMatmul(), _JaggedOuter()


def matmul(
    xp: AnyBackend,
    values: Tensor,
    offsets: Tensor,
    weights: Tensor,
    name: str,
    transposed: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """[N, K] by [S, K, M], or by [S, M, K] if `transposed`. Bad offsets are called `name`."""
    operands = (values, offsets, weights) if bias is None else (values, offsets, weights, bias)
    has_bias = bias is not None
    return xp.bind(JAGGED_MATMUL, *operands, transposed=transposed, has_bias=has_bias, name=name)[0]


def outer(xp: AnyBackend, x: Tensor, y: Tensor, offsets: Tensor, name: str) -> Tensor:
    """[N, K] and [N, M] to [S, K, M]. Bad offsets are called `name`."""
    return xp.bind(JAGGED_OUTER, x, y, offsets, name=name)[0]
