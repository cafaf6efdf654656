"""The rows that win a min or max. Small changes of the data do not change which they are."""

from __future__ import annotations

from ops_core._arrays import widened
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._keys import KEY_PARAMS, Keys, keys_of
from ops_core._primitive import (
    Derivatives,
    Node,
    Operands,
    Param,
    Params,
    Primitive,
    Spec,
    Wanted,
    or_zeros,
)
from ops_core._primitives import reduce


class _ShareAmongWinners(Primitive):
    name = "share_among_winners"
    rank = 2
    params = KEY_PARAMS | {"largest": Param.FLAG}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec(operands[0].shape[-2:], operands[0].dtype)]

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        data, amounts, _ = node.operands
        keys, largest = keys_of(node, 2), node.params["largest"]
        # Zeros rather than None: torch calls a gradient that nothing reaches an error.
        flat = or_zeros(xp, None, data, data) if wanted[0] else None
        if not wanted[1]:
            return [flat]
        return [flat, average(xp, data, cotangents[0], keys, amounts.shape[-2], largest)]

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        if tangents[1] is None:
            return [None]
        return [share(xp, node.operands[0], tangents[1], keys_of(node, 2), node.params["largest"])]


class _SegmentArgExtreme(Primitive):
    name = "segment_arg_extreme"
    rank = 2
    params = KEY_PARAMS | {"segments": Param.SIZE, "largest": Param.FLAG}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec((params["segments"], operands[0].shape[-1]), operands[1].dtype)]


SHARE_AMONG_WINNERS, SEGMENT_ARG_EXTREME = _ShareAmongWinners(), _SegmentArgExtreme()


def first(xp: AnyBackend, data: Tensor, keys: Keys, segments: Size, largest: bool) -> Tensor:
    """[N, D] to [S, D]: the first row that holds the extreme, or -1."""
    params = {**keys.params(), "segments": segments, "largest": largest}
    return xp.bind(SEGMENT_ARG_EXTREME, xp.stop_gradient(data), keys.array, **params)[0]


def share(xp: AnyBackend, data: Tensor, amounts: Tensor, keys: Keys, largest: bool) -> Tensor:
    """[S, D] to [N, D]: each amount, shared evenly among the rows that hold the extreme."""
    params = keys.params()
    return xp.bind(SHARE_AMONG_WINNERS, data, amounts, keys.array, **params, largest=largest)[0]


def average(
    xp: AnyBackend, data: Tensor, values: Tensor, keys: Keys, segments: Size, largest: bool
) -> Tensor:
    """[N, D] to [S, D]: the mean of `values` over the rows that hold the extreme of `data`."""
    data = widened(xp, xp.stop_gradient(data))
    ones = xp.full((*[1] * (data.ndim - 2), segments, data.shape[-1]), 1, data.dtype, data)
    shares = share(xp, data, ones, keys, largest)
    return reduce.sum_rows(xp, xp.where(shares > 0, values, 0) * shares, keys, segments)
