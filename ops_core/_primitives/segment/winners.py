"""The *winners* of a min or max: the rows that hold it. Which rows win has no derivative."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._declaration import (
    FLAG,
    OFF,
    SIZE,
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
    Primitive,
    Wanted,
    zero_gradient,
)
from ops_core._primitives.segment import reduce


class Rule(NamedTuple):
    """The parameters of `share_among_winners`."""

    largest: bool
    ties_with_zero: bool = False


class _ShareAmongWinners(Primitive):
    """The gradient of min and max, for `data [N, D]` and `amounts [S, D]`.

    out[i, d] = amounts[s, d] / (number of winners) if row i wins segment s, else 0    [N, D]

    With `ties_with_zero`, an extreme of 0 counts one more winner than it has.
    """

    name = "share_among_winners"
    operands = {"data": BY_ROW, "amounts": BY_SEGMENT, "grouping": GROUPING}
    outputs = {"out": BY_ROW}
    params = {"largest": FLAG, "ties_with_zero": OFF}
    linear_in = ("amounts",)

    def results(self, call: Call) -> list[Spec]:
        return [Spec(call.data.shape[-2:], call.data.dtype)]

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        data, gradients = call.data, {}
        if "data" in wanted:
            gradients["data"] = zero_gradient(xp, data)
        if "amounts" in wanted:
            g, segments = cotangents[0], call.amounts.shape[-2]
            rule = Rule(call.largest, call.ties_with_zero)
            gradients["amounts"] = _average(xp, data, g, call.grouping, segments, rule)
        return gradients

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        if "amounts" not in tangents:
            return [None]
        rule = Rule(call.largest, call.ties_with_zero)
        return [share(xp, call.data, tangents["amounts"], call.grouping, rule)]


class _SegmentArgExtreme(Primitive):
    """The argmax, or argmin, of each segment and column of `data [N, D]`.

    out[s, d] = the first row that holds the extreme, or -1 if there is no row    [S, D]
    """

    name = "segment_arg_extreme"
    operands = {"data": BY_ROW, "grouping": GROUPING}
    outputs = {"out": replace(BY_SEGMENT, holds_row_numbers=True)}
    params = {"segments": SIZE, "largest": FLAG}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.segments, call.data.shape[-1]), call.grouping.array.dtype)]


class _Extreme(reduce.Reduction, names=("min", "max")):
    def vjp(self, cotangent: Tensor, summed: tuple[int, ...]) -> Tensor:
        rule = Rule(self.name == "max", self.ties_with_zero)
        return share(self.xp, self.data, cotangent, self.grouping, rule, summed)

    def jvp(self, tangent: Tensor) -> Tensor:
        rule = Rule(self.name == "max")
        return _average(self.xp, self.data, tangent, self.grouping, self.segments, rule)


SHARE_AMONG_WINNERS, SEGMENT_ARG_EXTREME = _ShareAmongWinners(), _SegmentArgExtreme()


def first(
    xp: AnyBackend, data: Tensor, grouping: Grouping, segments: Size, largest: bool
) -> Tensor:
    """[N, D] to [S, D]: the first row that holds the extreme, or -1."""
    data = xp.stop_gradient(data)
    return xp.bind(
        SEGMENT_ARG_EXTREME, data=data, grouping=grouping, segments=segments, largest=largest
    )[0]


def share(
    xp: AnyBackend,
    data: Tensor,
    amounts: Tensor,
    grouping: Grouping,
    rule: Rule,
    summed: tuple[int, ...] = (),
) -> Tensor:
    """[S, D] to [N, D]: each amount, shared evenly among the rows that hold the extreme."""
    return xp.bind(
        SHARE_AMONG_WINNERS,
        data=data,
        amounts=amounts,
        grouping=grouping,
        **rule._asdict(),
        summed=summed,
    )[0]


def _average(
    xp: AnyBackend, data: Tensor, values: Tensor, grouping: Grouping, segments: Size, rule: Rule
) -> Tensor:
    """[N, D] to [S, D]: the mean of `values` over the rows that hold the extreme of `data`."""
    data = widened(xp, xp.stop_gradient(data))
    ones = xp.full((*[1] * (data.ndim - 2), segments, data.shape[-1]), 1, data.dtype, data)
    shares = share(xp, data, ones, grouping, rule)
    terms = xp.where(shares > 0, widened(xp, values), 0) * shares
    return reduce.sum_rows(xp, terms, grouping, segments)
