"""The derivatives of each reduction."""

from __future__ import annotations

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Tensor
from ops_core._declaration import Call
from ops_core._primitives import center, reduce, scan, softmax, winners


class _Reduction:
    """One result of `segment_reduce`. Sum and mean do not read its data, which may not be kept."""

    def __init__(self, xp: AnyBackend, call: Call, name: str, result: Tensor) -> None:
        self.xp, self.name, self.result = xp, name, result
        self.data, self.grouping = call.data, call.grouping
        self.rows, self.segments = self.data.shape[-2], call.segments
        self.correction = call.correction

    def vjp(self, cotangent: Tensor, summed: tuple[int, ...]) -> Tensor:
        xp, name = self.xp, self.name
        if name == "sum":
            return self._gather(cotangent, summed)
        if name in ("min", "max"):
            return winners.share(xp, self.data, cotangent, self.grouping, name == "max", summed)
        wide = widened(xp, cotangent)
        if name == "mean":
            return self._gather(
                xp.cast(wide * self._inverse_counts(wide, 0), cotangent.dtype), summed
            )
        if name in ("var", "std"):
            return center.center_and_scale(
                xp, self.data, wide * self._spread_slopes(wide), self.grouping, summed
            )
        return self._times_row_slopes(self._gather(wide))

    def jvp(self, tangent: Tensor) -> Tensor:
        xp, name, grouping, segments = self.xp, self.name, self.grouping, self.segments
        if name in ("sum", "mean"):
            return reduce.reduce_rows(xp, tangent, grouping, segments, name, 0)[0]
        if name in ("min", "max"):
            return winners.average(xp, self.data, tangent, grouping, segments, name == "max")
        if name in ("var", "std"):
            products = center.covary(xp, self.data, tangent, grouping, segments)
            slopes = self._spread_slopes(products)
            return xp.where(slopes == 0, 0, products) * slopes
        return reduce.sum_rows(xp, self._times_row_slopes(widened(xp, tangent)), grouping, segments)

    def _times_row_slopes(self, x: Tensor) -> Tensor:
        """`x` times the derivative of a product or logsumexp by each row."""
        xp, data = self.xp, widened(self.xp, self.data)
        if self.name == "prod":
            return scan.product_of_others(xp, data, self.grouping, self.segments) * x
        # A result of -inf often gets an infinite cotangent, and its gradient is still 0.
        shares = softmax.softmax(xp, data, self.grouping, self.segments)
        return shares * xp.where(shares == 0, 0, x)

    def _spread_slopes(self, like: Tensor) -> Tensor:
        """The derivative of var or std by a row, over that row's distance from the mean."""
        xp, inverse = self.xp, self._inverse_counts(like, self.correction)
        if self.name == "var":
            return 2 * inverse
        std = widened(xp, self.result)
        flat = (std == 0) | (
            inverse == 0
        )  # An empty segment's result is the fill, which may be NaN.
        return xp.where(flat, 0, inverse) / xp.where(flat, 1, std)

    def _gather(self, table: Tensor, summed: tuple[int, ...] = ()) -> Tensor:
        return reduce.gather_rows(self.xp, table, self.grouping, self.rows, summed)

    def _inverse_counts(self, like: Tensor, correction: float) -> Tensor:
        """1 / (count - correction), or 0. XLA multiplies by this even when asked to divide."""
        xp = self.xp
        counts = reduce.count_rows(xp, self.grouping, self.rows, self.segments)[..., None]
        freedom = xp.cast(counts, like.dtype) - correction
        return xp.where((freedom > 0) & (counts > 0), 1 / freedom, 0)


def reductions(xp: AnyBackend, call: Call) -> list[_Reduction]:
    names = call.reduce.split(",")
    return [_Reduction(xp, call, name, result) for name, result in zip(names, call.results)]
