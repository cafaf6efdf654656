"""A batch of ids for many tables, as the embedding kernels take it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import OFF, TEXT, VECTOR, Call, Param, Type
from ops_core._grouping import Grouping
from ops_core._primitives.jagged.labels import label_rows
from ops_core._primitives.segment.reduce import count_rows, gather_rows, inverse_counts

OPERANDS = {"indices": VECTOR, "offsets": VECTOR, "weights": replace(VECTOR, optional=True)}
# `features`, `reduce` and `names` have an entry for each feature, with commas between them.
PARAMS = {
    "features": TEXT,
    "reduce": TEXT,
    "op": TEXT,
    "names": Param(Type.TEXT, ""),
    "ignores": OFF,
}


def joined(entries: Sequence[Any]) -> str:
    return ",".join([str(entry) for entry in entries])


def numbers_in(text: str) -> list[int]:
    return [int(entry) for entry in text.split(",")]


class Bags(NamedTuple):
    """The arguments that all embedding kernels share.

    `offsets [F * B + 1]` cuts `indices [N]` into B bags for each of F features. `weights [N]` has
    the dtype in which sums accumulate, float32 or float64.
    """

    indices: Tensor
    offsets: Tensor
    weights: Tensor | None
    features: str
    reduce: str
    op: str
    names: str = ""
    ignores: bool = False  # Whether any id out of range is padding.

    @staticmethod
    def of(call: Call) -> Bags:
        arrays = call.indices, call.offsets, call.weights
        return Bags(*arrays, call.features, call.reduce, call.op, call.names, call.ignores)

    def with_(self, **changes: Any) -> Bags:
        return Bags(**(self.arguments() | changes))

    def arguments(self) -> dict[str, Any]:
        return dict(zip((*OPERANDS, *PARAMS), self))

    def params(self) -> tuple[Any, ...]:
        return self.features, self.reduce, self.op, self.names, self.ignores

    def tables(self) -> list[int]:
        """The number of the table that each feature reads."""
        return numbers_in(self.features)

    def pools(self) -> bool:
        return not self.reduce.startswith("none")

    def batch_size(self) -> Size:
        return (self.offsets.shape[-1] - 1) // (self.features.count(",") + 1)

    def result_shape(self, widths: Sequence[Size]) -> tuple[Size, Size]:
        """The shape of the lookup's result, for tables of these `widths`."""
        if self.pools():
            return self.batch_size(), sum([widths[table] for table in self.tables()])
        return self.indices.shape[-1], max([widths[table] for table in self.tables()])


def _column(values: Sequence[int], rank: int) -> list[Any]:
    return [(values, (*[1] * (rank - 1), len(values), 1))]


class Uses:
    """For each id in a batch: its bag, its feature, its table's height, and whether it is live."""

    def __init__(self, xp: AnyBackend, bags: Bags, heights: Sequence[Size]) -> None:
        self._xp, self._bags, self.count = xp, bags, bags.indices.shape[-1]
        # Slack gets -1 as its bag and as its feature.
        self.bag = label_rows(xp, bags.offsets, self.count, f"{bags.op}: offsets")
        size = bags.batch_size()
        self.feature = self.bag // (max(size, 1) if xp.is_static(size) else size)
        self.height = self.by_feature([heights[table] for table in bags.tables()])
        self.is_live = (bags.indices >= 0) & (xp.cast(bags.indices, "int64") < self.height)

    def by_feature(self, values: Sequence[Size]) -> Tensor:
        """Gives each id its feature's entry of `values`. Slack gets 0."""
        xp, like = self._xp, self.feature
        shape = [1] * (like.ndim + 1)
        if all(xp.is_static(value) and abs(value) < 2**31 for value in values):
            (column,) = xp.constants(_column, (tuple(values), like.ndim), like)
            return xp.cast(self._spread(column, like), "int64")
        column = xp.concat([xp.full(shape, value, "int64", like) for value in values], -2)
        return self._spread(column, like)

    def as_sums(self, like: Tensor) -> Bags:
        """The same batch, with each mean as a weighted sum in the dtype of `like`."""
        bags, reductions = self._bags, self._bags.reduce.split(",")
        if "mean" not in reductions:
            return bags
        xp = self._xp
        live = Grouping(xp.where(self.is_live, self.bag, -1), "ids", bags.op)
        counts = count_rows(xp, live, self.count, bags.offsets.shape[-1] - 1)
        shares = self._spread(inverse_counts(xp, counts, like), self.bag)
        if "sum" in reductions:
            is_mean = self.by_feature([int(name == "mean") for name in reductions]) != 0
            shares = xp.where(is_mean, shares, 1)
        if bags.weights is not None:
            shares = xp.where(self.is_live, bags.weights, 0) * shares
        return bags.with_(weights=shares, reduce=bags.reduce.replace("mean", "sum"))

    def _spread(self, column: Tensor, ids: Tensor) -> Tensor:
        rows = gather_rows(self._xp, column, Grouping(ids, "ids", self._bags.op), self.count)
        return rows[..., 0]
