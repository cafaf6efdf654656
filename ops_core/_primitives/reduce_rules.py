"""The derivatives of each reduction."""

from __future__ import annotations

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Tensor
from ops_core._keys import keys_of
from ops_core._primitive import Node
from ops_core._primitives import reduce, scan, winners


class Reduction:
    """One call of `segment_reduce`. Sum and mean do not read its data, which may not be kept."""

    def __init__(self, xp: AnyBackend, node: Node) -> None:
        self.xp = xp
        self.data = node.operands[0]
        self.keys = keys_of(node, 1)
        self.rows, self.segments = self.data.shape[-2], node.params["segments"]

    def vjp(self, name: str, cotangent: Tensor) -> Tensor:
        xp = self.xp
        if name == "sum":
            return self.gather(cotangent)
        if name == "mean":
            wide = widened(xp, cotangent)
            return self.gather(xp.cast(wide * self.inverse_counts(wide), cotangent.dtype))
        if name in ("min", "max"):
            return winners.share(xp, self.data, cotangent, self.keys, name == "max")
        return self.slopes(name) * self.gather(widened(xp, cotangent))

    def jvp(self, name: str, tangent: Tensor) -> Tensor:
        xp = self.xp
        if name in ("sum", "mean"):
            return reduce.reduce_rows(xp, tangent, self.keys, self.segments, name, 0)[0]
        if name in ("min", "max"):
            return winners.average(xp, self.data, tangent, self.keys, self.segments, name == "max")
        return reduce.sum_rows(xp, self.slopes(name) * tangent, self.keys, self.segments)

    def slopes(self, name: str) -> Tensor:
        """The derivative of each row's segment by that row, in float32 or wider. Slack has 0."""
        data = widened(self.xp, self.data)
        return scan.product_of_others(self.xp, data, self.keys, self.segments)

    def gather(self, table: Tensor) -> Tensor:
        return reduce.gather_rows(self.xp, table, self.keys, self.rows)

    def inverse_counts(self, like: Tensor, correction: float = 0) -> Tensor:
        """1 / (count - correction), or 0. XLA multiplies by this even when asked to divide."""
        xp = self.xp
        counts = reduce.count_rows(xp, self.keys, self.rows, self.segments)
        free = xp.cast(counts, like.dtype)[..., None] - correction
        return xp.where(free > 0, 1 / free, 0)
