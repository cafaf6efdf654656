"""Matrix products by segment. Each one's derivatives are made of the two."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ops_core._backend import AnyBackend, Tensor
from ops_core._declaration import (
    OFF,
    TEXT,
    VECTOR,
    Call,
    Operand,
    Spec,
)
from ops_core._grouping import Grouping
from ops_core._primitive import (
    ByOperand,
    Degree,
    Derivatives,
    Multilinear,
    Primitive,
    Wanted,
    add,
)
from ops_core._primitives import reduce


class _JaggedMatmul(Primitive):
    name = "jagged_matmul"
    operands = {
        "values": Operand(2),
        "offsets": VECTOR,
        "weights": Operand(3),
        "bias": Operand(2, optional=True),
    }
    outputs = {"out": Operand(2)}
    params = {"transposed": OFF, "name": TEXT}

    def results(self, call: Call) -> list[Spec]:
        width = call.weights.shape[-2 if call.transposed else -1]
        return [Spec((call.values.shape[-2], width), call.values.dtype)]

    def degree(self, params: Mapping[str, Any]) -> Degree:
        return Degree.NONLINEAR if params["has_bias"] else Degree.MULTILINEAR

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        g, offsets, name, gradients = cotangents[0], call.offsets, call.name, {}
        if "values" in wanted:
            gradients["values"] = matmul(
                xp, g, offsets, call.weights, name, not call.transposed, summed=wanted["values"]
            )
        if "weights" in wanted:
            x, y = (g, call.values) if call.transposed else (call.values, g)
            gradients["weights"] = outer(xp, x, y, offsets, name, wanted["weights"])
        if "bias" in wanted:
            grouping, segments = Grouping(offsets, "offsets", name), call.weights.shape[-3]
            gradients["bias"] = reduce.sum_rows(xp, g, grouping, segments, wanted["bias"])
        return gradients

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        pairs = (tangents.get("values"), call.weights), (call.values, tangents.get("weights"))
        terms = [
            matmul(xp, x, call.offsets, w, call.name, call.transposed)
            for x, w in pairs
            if x is not None and w is not None
        ]
        if "bias" in tangents:
            grouping = Grouping(call.offsets, "offsets", call.name)
            terms.append(reduce.gather_rows(xp, tangents["bias"], grouping, call.values.shape[-2]))
        return [add(*terms)]


class _JaggedOuter(Multilinear):
    name = "jagged_outer"
    operands = {"x": Operand(2), "y": Operand(2), "offsets": VECTOR}
    outputs = {"out": Operand(3)}
    params = {"name": TEXT}

    def results(self, call: Call) -> list[Spec]:
        x, y = call.x, call.y
        return [Spec((call.offsets.shape[-1] - 1, x.shape[-1], y.shape[-1]), x.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        g, offsets, name, gradients = cotangents[0], call.offsets, call.name, {}
        if "x" in wanted:
            gradients["x"] = matmul(xp, call.y, offsets, g, name, True, summed=wanted["x"])
        if "y" in wanted:
            gradients["y"] = matmul(xp, call.x, offsets, g, name, summed=wanted["y"])
        return gradients


JAGGED_MATMUL, JAGGED_OUTER = _JaggedMatmul(), _JaggedOuter()


def matmul(
    xp: AnyBackend,
    values: Tensor,
    offsets: Tensor,
    weights: Tensor,
    name: str,
    transposed: bool = False,
    bias: Tensor | None = None,
    summed: tuple[int, ...] = (),
) -> Tensor:
    """[N, K] by [S, K, M], or by [S, M, K] if `transposed`. Bad offsets are called `name`."""
    return xp.bind(
        JAGGED_MATMUL,
        values=values,
        offsets=offsets,
        weights=weights,
        bias=bias,
        transposed=transposed,
        name=name,
        summed=summed,
    )[0]


def outer(
    xp: AnyBackend, x: Tensor, y: Tensor, offsets: Tensor, name: str, summed: tuple[int, ...] = ()
) -> Tensor:
    """[N, K] and [N, M] to [S, K, M]. Bad offsets are called `name`."""
    return xp.bind(JAGGED_OUTER, x=x, y=y, offsets=offsets, name=name, summed=summed)[0]
