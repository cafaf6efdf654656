"""Joining jagged arrays segment by segment and, its transpose, taking them apart."""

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


class _JoinSegments(Primitive):
    """Operands are the origin, each part's offsets, and then the parts' values or, `transposed`,
    the joined ones. Results are the other values, with `rows` rows, and the joined offsets."""

    name = "join_segments"
    rank = 1
    params = {
        "rows": Param.SIZES,
        "transposed": Param.FLAG,
        "name": Param.TEXT,
        "names": Param.TEXT,
    }

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        offsets, values = operands[1], operands[-1]
        moved = [Spec((rows, values.shape[-1]), values.dtype) for rows in params["rows"]]
        return [*moved, Spec((offsets.shape[-1],), offsets.dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        transposed, like = node.params["transposed"], first_given(cotangents[:-1])
        count = len(node.operands) - 1 if transposed else len(node.operands) // 2 + 1
        gradients = xp.bind(
            self,
            *node.operands[:count],
            *(or_zeros(xp, g, result, like) for g, result in zip(cotangents, node.results[:-1])),
            rows=tuple(x.shape[-2] for x in node.operands[count:]),
            transposed=not transposed,
            name=node.params["name"],
            names=node.params["names"],
        )
        return [*[None] * count, *gradients[:-1]]


JOIN_SEGMENTS = _JoinSegments()
