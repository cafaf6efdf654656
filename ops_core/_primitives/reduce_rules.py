"""The derivatives of each reduction."""

from __future__ import annotations

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Tensor
from ops_core._keys import keys_of
from ops_core._primitive import Node
from ops_core._primitives import center, reduce, scan, softmax, winners


class _Reduction:
    """One result of `segment_reduce`. Sum and mean do not read its data, which may not be kept."""

    def __init__(self, xp: AnyBackend, node: Node, name: str, result: Tensor) -> None:
        self.xp, self.name, self.result = xp, name, result
        self.data, self.keys = node.operands[0], keys_of(node, 1)
        self.rows, self.segments = self.data.shape[-2], node.params["segments"]
        self.correction = node.params["correction"]

    def vjp(self, cotangent: Tensor) -> Tensor:
        xp, name = self.xp, self.name
        if name == "sum":
            return self._gather(cotangent)
        if name in ("min", "max"):
            return winners.share(xp, self.data, cotangent, self.keys, name == "max")
        wide = widened(xp, cotangent)
        if name == "mean":
            return self._gather(xp.cast(wide * self._inverse_counts(wide, 0), cotangent.dtype))
        if name in ("var", "std"):
            return center.center_and_scale(
                xp, self.data, wide * self._spread_slopes(wide), self.keys
            )
        return self._times_row_slopes(self._gather(wide))

    def jvp(self, tangent: Tensor) -> Tensor:
        xp, name, keys, segments = self.xp, self.name, self.keys, self.segments
        if name in ("sum", "mean"):
            return reduce.reduce_rows(xp, tangent, keys, segments, name, 0)[0]
        if name in ("min", "max"):
            return winners.average(xp, self.data, tangent, keys, segments, name == "max")
        if name in ("var", "std"):
            products = center.covary(xp, self.data, tangent, keys, segments)
            slopes = self._spread_slopes(products)
            return xp.where(slopes == 0, 0, products) * slopes
        return reduce.sum_rows(xp, self._times_row_slopes(widened(xp, tangent)), keys, segments)

    def _times_row_slopes(self, x: Tensor) -> Tensor:
        """`x` times the derivative of a product or logsumexp by each row."""
        xp, data = self.xp, widened(self.xp, self.data)
        if self.name == "prod":
            return scan.product_of_others(xp, data, self.keys, self.segments) * x
        # A result of -inf often gets an infinite cotangent, and its gradient is still 0.
        shares = softmax.softmax(xp, data, self.keys, self.segments)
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

    def _gather(self, table: Tensor) -> Tensor:
        return reduce.gather_rows(self.xp, table, self.keys, self.rows)

    def _inverse_counts(self, like: Tensor, correction: float) -> Tensor:
        """1 / (count - correction), or 0. XLA multiplies by this even when asked to divide."""
        xp = self.xp
        counts = reduce.count_rows(xp, self.keys, self.rows, self.segments)[..., None]
        freedom = xp.cast(counts, like.dtype) - correction
        return xp.where((freedom > 0) & (counts > 0), 1 / freedom, 0)


def reductions(xp: AnyBackend, node: Node) -> list[_Reduction]:
    names = node.params["reduce"].split(",")
    return [_Reduction(xp, node, name, result) for name, result in zip(names, node.results)]
