"""Two versions of a kernel that updates an operand."""

from ops_core._declaration import Grouped, Layout, Operand, Param, Spec, Type
from ops_core._primitive import Primitive


class AddRows(Primitive):
    name = "add_rows"
    operands = {
        "table": Operand(2, Layout.ROWS, in_place=True),
        "rows": Operand(2),
        "ids": Grouped(),
    }
    outputs = {}

    def results(self, call):
        return []


class AddWeightedRows(AddRows):
    """It also gives the total of all that was prepared for `ids`."""

    version = 2
    operands = {**AddRows.operands, "weights": Operand(2, optional=True)}
    outputs = {"total": Operand(1)}
    params = {"scale": Param(Type.SCALAR, 10)}

    def results(self, call):
        return [Spec((1,), "int32")]


V1, V2 = AddRows(), AddWeightedRows()
