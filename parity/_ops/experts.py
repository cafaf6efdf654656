"""Cases and references for `gated_experts`.

The activation is "bilinear", as both frameworks round that alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity._op import Args, Op
from parity._ops.matmul import width_of
from parity._scenarios import Draw, Scenario
from parity._tree import NDArray

_CHOICES, _HIDDEN = 2, 3


def _bilinear(rows: NDArray) -> NDArray:
    return rows[:, :_HIDDEN] * rows[:, _HIDDEN:]


def _build(draw: Draw, transposed: bool) -> Args:
    ids = draw.ids()
    experts = ids[: len(ids) // _CHOICES * _CHOICES].reshape(-1, _CHOICES)
    is_slack, width = (experts < 0) | (experts >= draw.segments), width_of(draw)

    def matrices(*shape: int) -> NDArray:
        values = draw.values(draw.segments, *(shape[::-1] if transposed else shape))
        return draw.spoil(values, draw.lengths == 0)

    return {
        "tokens": draw.spoil(draw.values(len(experts), width), is_slack.sum(1) == _CHOICES),
        "experts": draw.index(experts),
        "gates": draw.spoil(draw.values(*experts.shape), is_slack),
        "up": matrices(width, 2 * _HIDDEN),
        "down": matrices(_HIDDEN, width),
        "up_bias": draw.values(draw.segments, 2 * _HIDDEN) if transposed else None,
        "down_bias": draw.values(draw.segments, width) if transposed else None,
        "activation": "bilinear",
        "transposed": transposed,
    }


class _Choices:
    """Each choice that names an expert, with its token, matrices and results."""

    def __init__(self, args: Args) -> None:
        experts = args["experts"]
        self.is_live = (experts >= 0) & (experts < len(args["up"]))
        self.owners, self.experts = self.is_live.nonzero()[0], experts[self.is_live]
        self.up, self.down = (
            (args[name].swapaxes(1, 2) if args["transposed"] else args[name])[self.experts]
            for name in ("up", "down")
        )
        up_bias, down_bias = (
            0 if args[name] is None else args[name][self.experts]
            for name in ("up_bias", "down_bias")
        )
        self.tokens, self.gates = args["tokens"][self.owners], args["gates"][self.is_live][:, None]
        self.first = np.einsum("nd,ndm->nm", self.tokens, self.up) + up_bias
        self.second = np.einsum("nh,nhc->nc", _bilinear(self.first), self.down) + down_bias


def _summed(rows: NDArray, ids: NDArray, count: int) -> NDArray:
    out = np.zeros((count, *rows.shape[1:]))
    np.add.at(out, ids, rows)
    return out


def _reference(**args: Any) -> NDArray:
    choices = _Choices(args)
    return _summed(choices.second * choices.gates, choices.owners, len(args["tokens"]))


def _gradient(g: Sequence[NDArray], **args: Any) -> Args:
    choices = _Choices(args)
    of_second = g[0][choices.owners] * choices.gates
    of_hidden = np.einsum("nc,nhc->nh", of_second, choices.down)
    of_first = np.tile(of_hidden, 2) * np.roll(choices.first, _HIDDEN, 1)
    of_gates = np.zeros(args["gates"].shape)
    of_gates[choices.is_live] = (g[0][choices.owners] * choices.second).sum(1)
    of_tokens = np.einsum("nm,ndm->nd", of_first, choices.up)
    outer = "ni,nj->nji" if args["transposed"] else "ni,nj->nij"
    by_choice = {
        "up": np.einsum(outer, choices.tokens, of_first),
        "down": np.einsum(outer, _bilinear(choices.first), of_second),
        "up_bias": of_first,
        "down_bias": of_second,
    }
    return {
        "tokens": _summed(of_tokens, choices.owners, len(args["tokens"])),
        "gates": of_gates,
        **{
            name: None if args[name] is None else _summed(x, choices.experts, len(args["up"]))
            for name, x in by_choice.items()
        },
    }


def _finite(scenario: Scenario) -> Scenario:
    """Which of an infinity and NaN comes out of several products depends on their order."""
    return replace(scenario, values="normal") if scenario.values == "special" else scenario


OPS = [
    Op(
        "gated_experts",
        _build,
        _reference,
        _gradient,
        [{"transposed": False}, {"transposed": True}],
        # A half type is rounded after each step, and the tolerances allow for one rounding.
        dtypes=("float32", "float64"),
        same_gradient_bits=False,
        adapt=_finite,
    )
]
