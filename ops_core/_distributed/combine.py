"""Combines the devices' reductions of their local rows into the reduction of all rows."""

from __future__ import annotations

from math import inf
from typing import Any, NamedTuple

from ops_core import _checks as check
from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._distributed.group import Group
from ops_core._grouping import Grouping
from ops_core._prepared import Segments
from ops_core._primitive import is_inexact
from ops_core._primitives.segment import winners
from ops_core._primitives.segment.reduce import (
    count_rows,
    gather_rows,
    inverse_counts,
    reduce_rows,
    sum_rows,
)
from ops_core._primitives.shared.reciprocal import reciprocal
from ops_core._segments import checked_grouping


def agreed_count(
    xp: AnyBackend, group: Group, op: str, segment_ids: Any, num_segments: Any, offsets: Any
) -> Any:
    """`num_segments`, which for ids defaults to one more than the largest on any device."""
    if num_segments is not None or offsets is not None or isinstance(segment_ids, Segments):
        return num_segments
    ids = checked_grouping(xp, op, segment_ids, offsets).array
    return xp.read_size(op, "num_segments", group.max(check.largest(xp, ids, -1)[None])[0] + 1)


class SplitSegments(NamedTuple):
    """`count` segments that span devices. This device holds `rows` rows of them, as `[rows, D]`."""

    xp: AnyBackend
    group: Group
    grouping: Grouping
    rows: Size
    count: Size

    def reduce(self, data: Tensor, name: str, fill: float | None) -> Tensor:
        """Reduces `data` over all devices. Float results are float32 or wider."""
        xp, data = self.xp, widened(self.xp, data)
        if name == "sum":
            return self.from_sums(sum_rows(xp, data, self.grouping, self.count), name, fill)
        local = reduce_rows(xp, data, self.grouping, self.count, name)[0]
        if name == "mean":
            return self._from_means(local, fill)
        if is_inexact(xp.dtype(data)):
            return self._float_extreme(data, local, name == "max", fill)
        # There is only a max collective. `~` reverses the order of integers, and unlike negation
        # cannot overflow.
        best = self.group.max(local) if name == "max" else ~self.group.max(~local)
        return best if fill is None else xp.where(self._lengths() == 0, fill, best)

    def from_sums(self, local: Tensor, name: str, fill: float | None) -> Tensor:
        xp, total = self.xp, self.group.sum(local)
        if name == "sum" and (fill is None or fill == 0):
            return total
        lengths = self._lengths()
        if name == "mean":
            total = total * inverse_counts(xp, lengths[..., 0], total)
        return xp.where(lengths == 0, 0 if fill is None else fill, total)

    def _from_means(self, local: Tensor, fill: float | None) -> Tensor:
        """Each device's mean counts by its share of the rows, as a sum of them might overflow."""
        xp, lengths = self.xp, self._lengths()
        held = count_rows(xp, self.grouping, self.rows, self.count)[..., None]
        share = xp.cast(held, local.dtype) * inverse_counts(xp, lengths[..., 0], local)
        return xp.where(lengths == 0, 0 if fill is None else fill, self.group.sum(local * share))

    def softmax(self, data: Tensor) -> Tensor:
        xp, data = self.xp, widened(self.xp, data)
        # Softmax is invariant to the shift, so the max needs no derivative. It need not propagate
        # NaN either, as the sum of the exponentials does that.
        row_max = self.group.max(
            reduce_rows(xp, xp.stop_gradient(data), self.grouping, self.count, "max")[0]
        )
        shifted = data - self._spread(xp.where(row_max == -inf, 0, row_max))
        is_live = self._spread(xp.full((self.count, 1), 1, "bool", data))
        powers = xp.exp(xp.where(is_live, shifted, -inf))
        total = self.group.sum(sum_rows(xp, powers, self.grouping, self.count))
        return xp.where(is_live, powers * self._spread(reciprocal(xp, total)), 0)

    def _float_extreme(
        self, data: Tensor, local: Tensor, is_max: bool, fill: float | None
    ) -> Tensor:
        xp, sign, local_value = self.xp, 1 if is_max else -1, self.xp.stop_gradient(local)
        is_nan = local_value != local_value
        ranked = xp.where(is_nan, inf, sign * local_value)
        global_max = self.group.max(
            xp.concat([ranked[None], xp.cast(is_nan, local_value.dtype)[None]], 0)
        )
        wins = xp.where(global_max[1] > 0, is_nan, ranked == global_max[0])

        # Each device splits its gradient evenly among its tied rows. Weighting each device by its
        # number of ties makes the split even over all devices.
        ones = xp.full(local_value.shape, 1, local_value.dtype, local_value)
        is_tied = (
            winners.share(xp, xp.stop_gradient(data), ones, self.grouping, winners.Rule(is_max)) > 0
        )
        ties = xp.where(wins, sum_rows(xp, xp.cast(is_tied, "int32"), self.grouping, self.count), 0)
        all_ties = self.group.sum(ties)
        share = xp.cast(ties, local_value.dtype) * reciprocal(
            xp, xp.cast(all_ties, local_value.dtype)
        )

        # A weighted sum of the extremes themselves would round them. So the sum is of
        # `best - local`, which is 0 and carries only the derivative. If the extreme is infinite or
        # NaN, `best` is 0 and the sum gives the value, which weighting cannot change.
        best = xp.where(
            global_max[0] == inf, 0, xp.where(global_max[0] == -inf, 0, sign * global_max[0])
        )
        result = best - self.group.sum(share * xp.where(ties > 0, best - local, 0))
        return xp.where(all_ties == 0, -sign * inf if fill is None else fill, result)

    def _lengths(self) -> Tensor:
        local_counts = count_rows(self.xp, self.grouping, self.rows, self.count)
        return self.group.sum(self.xp.cast(local_counts, "int64"))[:, None]

    def _spread(self, table: Tensor) -> Tensor:
        return gather_rows(self.xp, table, self.grouping, self.rows)
