"""Attention."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from parity._op import Args, Op, Peer
from parity._ops.matmul import alike, is_affordable, width_of
from parity._scenarios import Draw, Scenario
from parity._tree import NDArray


def _not_too_long(scenario: Scenario) -> Scenario:
    """The reference is quadratic. This length is still cut into several tiles and parts."""
    return replace(scenario, giant=min(scenario.giant, 600), segments=min(scenario.segments, 500))


def _build_attention(draw: Draw, causal: bool, activation: str, cross: bool) -> Args:
    """Cross-attention has grouped heads and a scale too, and segments without queries or keys."""
    kv = draw
    if cross:
        kv = Draw(draw.scenario, draw.rng)
        kv.lengths = np.roll(draw.lengths, 1) if draw.longest < 100 else draw.lengths * 9 // 10
        kv.offsets = draw.offsets[0] + np.concatenate([[0], np.cumsum(kv.lengths)])
        kv.rows = draw.rows - int(draw.offsets[-1] - kv.offsets[-1])
    depth = min(width_of(draw), 40)

    def heads(of: Draw, count: int, width: int) -> NDArray:
        # Where infinities turn to NaN depends on the order of the sums, so the special values are
        # whole segments of NaN, which must stay in their segments.
        special, segments = draw.scenario.values == "special", of.row_segments()
        source = Draw(replace(draw.scenario, values="normal"), draw.rng) if special else draw
        spoiled = (segments < 0) | (special & (segments % 3 == 0))
        return of.spoil(source.values(of.rows, count, width), spoiled)

    return {
        "q": heads(draw, 4 if cross else 2, depth),
        "k": heads(kv, 2, depth),
        "v": heads(kv, 2, depth + 1 if cross else depth),
        "offsets": draw.index(draw.offsets),
        "kv_offsets": draw.index(kv.offsets) if cross else None,
        "causal": causal,
        "scale": 0.25 if cross else None,
        "activation": activation,
    }


class _Block(NamedTuple):
    """Segments of equal lengths, as [segments, heads, rows, columns], less queries without keys."""

    rows: NDArray
    kv_rows: NDArray
    q: NDArray
    k: NDArray
    v: NDArray
    scale: float
    weights: NDArray
    # The derivative of an unnormalised weight by its score; 1 + the magnitudes in that score.
    slopes: NDArray
    spreads: NDArray


def _blocks(
    q: NDArray,
    k: NDArray,
    v: NDArray,
    offsets: NDArray,
    kv_offsets: NDArray | None,
    causal: bool,
    scale: float | None,
    activation: str,
) -> Iterator[_Block]:
    scale = max(q.shape[2], 1) ** -0.5 if scale is None else scale
    shared = np.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    for _, rows, kv_rows in alike(offsets, offsets if kv_offsets is None else kv_offsets):
        queries, keys = rows.shape[1], kv_rows.shape[1]
        sees = np.tri(queries, keys, keys - queries if causal else keys, bool)
        rows, sees = rows[:, sees.any(1)], sees[sees.any(1)]
        if rows.size == 0:
            continue
        own_q = q[rows].swapaxes(1, 2)
        own_k, own_v = (x[kv_rows].swapaxes(1, 2)[:, shared] for x in (k, v))
        scores = scale * own_q @ own_k.swapaxes(2, 3)
        if activation == "silu":
            gates = 1 / (1 + np.exp(-scores))
            weights = np.where(sees, scores * gates, 0)
            slopes = np.where(sees, gates * (1 + scores * (1 - gates)), 0)
        else:
            scores = np.where(sees, scores, -np.inf)
            weights = np.exp(scores - scores.max(3, keepdims=True))
            weights = slopes = weights / weights.sum(3, keepdims=True)
        spreads = sees * (1 + abs(scale * own_q) @ abs(own_k.swapaxes(2, 3)))
        yield _Block(rows, kv_rows, own_q, own_k, own_v, scale, weights, slopes, spreads)


def _as_magnitudes(block: _Block, activation: str) -> _Block:
    """Bounds on every term, with the error that a weight inherits from its score."""
    weights = block.spreads if activation == "silu" else block.weights * block.spreads
    q, k, v = abs(block.q), abs(block.k), abs(block.v)
    return block._replace(q=q, k=k, v=v, scale=abs(block.scale), weights=weights, slopes=weights)


def _attention(magnitudes: bool = False, **args: Any) -> NDArray:
    out = np.zeros((*args["q"].shape[:2], args["v"].shape[2]))
    for exact in _blocks(**args):
        block = _as_magnitudes(exact, args["activation"]) if magnitudes else exact
        out[block.rows] = (block.weights @ block.v).swapaxes(1, 2)
    return out


def _attention_gradient(g: Sequence[NDArray], magnitudes: bool = False, **args: Any) -> Args:
    gradients = {name: np.zeros_like(args[name]) for name in "qkv"}
    groups = args["k"].shape[1]
    for exact in _blocks(**args):
        block = _as_magnitudes(exact, args["activation"]) if magnitudes else exact
        d_out = g[0][block.rows].swapaxes(1, 2)
        d_weights = d_out @ block.v.swapaxes(2, 3)
        if args["activation"] == "softmax":
            mean = (exact.weights * d_weights).sum(3, keepdims=True)
            d_weights = d_weights + mean if magnitudes else d_weights - mean
        d_scores = block.scale * block.slopes * d_weights
        gradients["q"][block.rows] = (d_scores @ block.k).swapaxes(1, 2)
        for name, left, right in (("k", d_scores, block.q), ("v", block.weights, d_out)):
            by_head = left.swapaxes(2, 3) @ right
            gradients[name][block.kv_rows] = np.stack(
                [part.sum(1) for part in np.split(by_head, groups, 1)], 2
            )
    return gradients


def _torch_attention(q: Any, k: Any, v: Any, offsets: Any, causal: bool, **_: Any) -> Any:
    import torch

    bounds, out = offsets.tolist(), torch.zeros_like(q)
    for begin, end in pairwise(bounds):
        own_q, own_k, own_v = (x[begin:end].transpose(0, 1) for x in (q, k, v))
        attended = torch.nn.functional.scaled_dot_product_attention(
            own_q, own_k, own_v, is_causal=causal
        )
        out[begin:end] = attended.transpose(0, 1)
    return out


def _is_plain_attention(args: Args) -> bool:
    plain = args["activation"] == "softmax" and args["kv_offsets"] is None
    return plain and args["q"].size > 0 and is_affordable(args)


OPS = [
    Op(
        "jagged_attention",
        _build_attention,
        _attention,
        _attention_gradient,
        [
            {"causal": True, "activation": "softmax", "cross": False},
            {"causal": True, "activation": "silu", "cross": True},
            {"causal": False, "activation": "softmax", "cross": True},
        ],
        checked=["offsets", "kv_offsets"],
        result_scale=lambda **args: _attention(True, **args),
        gradient_scale=lambda g, **args: _attention_gradient(g, True, **args),
        gradient_rounds_twice=True,
        all_modes=False,
        adapt=_not_too_long,
        peers=[Peer("a loop of torch's attention", "torch", _torch_attention, _is_plain_attention)],
    ),
]
