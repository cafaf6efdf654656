"""An optimiser's step on the rows that a batch uses, in place."""

from __future__ import annotations

from ops_core._declaration import TEXT, Call, Layout, Operand, Param, Spec, Type
from ops_core._primitive import Primitive
from ops_core._primitives.embedding import bags

_LIKE_TABLES = Operand(2, Layout.ROWS, many=True, in_place=True)
_SETTING = Param(Type.SCALAR, 0)


class _Update(Primitive):
    """The cotangent is in the dtype of the weights. A `rate` takes the place of `lr`.

    Each list of states has an array for each table, or is empty if the optimiser keeps none.
    """

    name = "embedding_update"
    operands = {
        **bags.OPERANDS,
        "cotangent": Operand(2, Layout.ROWS),
        "rate": Operand(0, optional=True),
        "step": Operand(0, in_place=True),
        "means": _LIKE_TABLES,
        "squares": _LIKE_TABLES,
        "row_squares": Operand(1, many=True, in_place=True),
        "tables": _LIKE_TABLES,
    }
    outputs = {}
    params = {
        **bags.PARAMS,
        "optimizer": TEXT,
        **dict.fromkeys(("lr", "eps", "beta1", "beta2", "weight_decay"), _SETTING),
    }

    def results(self, call: Call) -> list[Spec]:
        return []


UPDATE = _Update()
