"""Turning offsets into a number for each row."""

from __future__ import annotations

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._primitive import Operands, Param, Params, Primitive, Spec


class _LabelRows(Primitive):
    name = "label_rows"
    rank = 1
    params = {
        "rows": Param.SIZE,
        "name": Param.TEXT,
        "is_capacity": Param.FLAG,
        "positions": Param.FLAG,
    }

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec((params["rows"],), operands[0].dtype)]


LABEL_ROWS = _LabelRows()


def label_rows(
    xp: AnyBackend,
    offsets: Tensor,
    rows: Size,
    name: str,
    positions: bool = False,
    is_capacity: bool = False,
) -> Tensor:
    """[S + 1] to [rows]: each row's segment, or its position in it. Slack gets -1.

    `is_capacity` says that the user chose `rows`, so that an error can point there too.
    """
    return xp.bind(
        LABEL_ROWS, offsets, rows=rows, name=name, is_capacity=is_capacity, positions=positions
    )[0]
