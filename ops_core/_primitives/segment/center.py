"""Rows less their segment's mean, scaled: the gradient of variance."""

from __future__ import annotations

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import (
    Call,
    Spec,
)
from ops_core._grouping import Grouping
from ops_core._primitive import (
    BY_ROW,
    BY_SEGMENT,
    GROUPING,
    ByOperand,
    Derivatives,
    Multilinear,
    Wanted,
)
from ops_core._primitives.segment import reduce
from ops_core._primitives.shared.reciprocal import reciprocal


class _CenterAndScale(Multilinear):
    name = "center_and_scale"
    operands = {"data": BY_ROW, "scales": BY_SEGMENT, "grouping": GROUPING}
    outputs = {"out": BY_ROW}

    def results(self, call: Call) -> list[Spec]:
        return [Spec(call.data.shape[-2:], call.data.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        g, gradients = cotangents[0], {}
        if "data" in wanted:
            gradients["data"] = xp.bind(self, **call.with_(data=g, summed=wanted["data"]))[0]
        if "scales" in wanted:
            gradients["scales"] = covary(xp, call.data, g, call.grouping, call.scales.shape[-2])
        return gradients


class _Spread(reduce.Reduction, names=("var", "std")):
    def vjp(self, cotangent: Tensor, summed: tuple[int, ...]) -> Tensor:
        wide = widened(self.xp, cotangent)
        return center_and_scale(
            self.xp, self.data, wide * self._slopes(wide), self.grouping, summed
        )

    def jvp(self, tangent: Tensor) -> Tensor:
        products = covary(self.xp, self.data, tangent, self.grouping, self.segments)
        slopes = self._slopes(products)
        return self.xp.where(slopes == 0, 0, products) * slopes

    def _slopes(self, like: Tensor) -> Tensor:
        """The derivative by a row, over that row's distance from the mean."""
        xp, inverse = self.xp, self.inverse_counts(like, self.correction)
        if self.name == "var":
            return 2 * inverse
        # An empty segment's result is the fill, which may be NaN.
        return inverse * reciprocal(xp, xp.where(inverse == 0, 0, widened(xp, self.result)))


CENTER_AND_SCALE = _CenterAndScale()


def center_and_scale(
    xp: AnyBackend, data: Tensor, scales: Tensor, grouping: Grouping, summed: tuple[int, ...] = ()
) -> Tensor:
    """`scales` is [S, D], in float32 or wider."""
    return xp.bind(CENTER_AND_SCALE, data=data, scales=scales, grouping=grouping, summed=summed)[0]


def covary(
    xp: AnyBackend, data: Tensor, other: Tensor, grouping: Grouping, segments: Size
) -> Tensor:
    """Each segment's sum of (data - its mean) * other, in float32 or wider."""
    data = widened(xp, data)
    ones = xp.full((*[1] * (data.ndim - 2), segments, data.shape[-1]), 1, data.dtype, data)
    # A constant drops out of the sum, so centering `other` too only clears its slack.
    other = center_and_scale(xp, widened(xp, other), ones, grouping)
    return reduce.sum_rows(
        xp, center_and_scale(xp, data, ones, grouping) * other, grouping, segments
    )
