"""Moving the rows that a mask keeps."""

from __future__ import annotations

from ops_core._backend import AnyBackend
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
)
from ops_core._primitives.reduce import gather_rows


class _CompactRows(Primitive):
    """Operands are the values, and the two results of `mask_plan`."""

    name = "compact_rows"
    rank = 2
    params = {"capacity": Param.SIZE}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        values = operands[0]
        return [Spec((params["capacity"], values.shape[-1]), values.dtype)]

    def degree(self, params: Params) -> Degree:
        return Degree.LINEAR

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        places = node.operands[1]
        return [gather_rows(xp, cotangents[0], Keys(places, "ids", self.name), places.shape[-1])]


COMPACT_ROWS = _CompactRows()
