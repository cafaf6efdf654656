"""Moving blocks of columns between tensors."""

from __future__ import annotations

from ops_core._backend import AnyBackend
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
    first_given,
    or_zeros,
)


class _Regroup(Primitive):
    """Operands are permutes, in_shapes, out_shapes and then the tensors."""

    name = "regroup"
    rank = 2
    params = {"widths": Param.SIZES, "transposed": Param.FLAG, "op": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        first = operands[3]
        return [Spec((first.shape[-2], width), first.dtype) for width in params["widths"]]

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        like = first_given(cotangents)
        gradients = xp.bind(
            self,
            *node.operands[:3],
            *(or_zeros(xp, g, result, like) for g, result in zip(cotangents, node.results)),
            widths=tuple(x.shape[-1] for x in node.operands[3:]),
            transposed=not node.params["transposed"],
            op=node.params["op"],
        )
        return [None, None, None, *gradients]


REGROUP = _Regroup()
