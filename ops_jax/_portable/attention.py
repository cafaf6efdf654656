"""Attention within segments, a tile of queries and a tile of keys at a time.

Each query sees one range of keys. A tile of queries, which may span many segments, loops over just
the keys that one of them sees. The heads that share a head of k and v are queries of their own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ops_core._primitives import attention
from ops_jax._portable.arrays import (
    as_index,
    largest_in_batch,
    numbers,
    padded,
    product,
    repeat,
    where_rows,
    widened,
)
from ops_jax._portable.groups import Groups
from ops_jax._portable.lowering import lowers

_TILE = 128
_State = TypeVar("_State")


class _Queries(NamedTuple):
    """A tile of scaled queries [T, G, D], which see the keys `begin:end`, or a stack of tiles."""

    q: Array
    begin: Array
    end: Array


class _Keys(NamedTuple):
    """A tile of keys, as a tile of queries meets it."""

    start: Array
    k: Array
    v: Array
    is_seen: Array  # [queries, keys]
    scores: Array  # [queries, keys, G]


class _Problem:
    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        offsets: Array,
        kv_offsets: Array,
        *,
        causal: bool,
        scale: float | None,
        **_: Any,
    ) -> None:
        (self.rows, heads, width), self.kv_heads = q.shape, k.shape[1]
        self.group = heads // self.kv_heads
        self.tiles = (self.rows * self.group + _TILE - 1) // _TILE
        self._q_dtype, self.dtype = q.dtype, jnp.promote_types(q.dtype, jnp.float32)
        has_a_tile = jax.core.min_dim(k.shape[0], _TILE) == _TILE
        self.k, self.v = (x if has_a_tile else padded(x, _TILE) for x in (k, v))
        default = jnp.maximum(as_index(width), 1).astype(self.dtype) ** -0.5
        self.scale = default if scale is None else scale

        queries, keys = Groups(offsets, self.rows), Groups(kv_offsets, k.shape[0])
        begin, end = queries.spread(keys.starts), queries.spread(keys.starts + keys.counts)
        if causal:
            end = queries.without_slack(end - queries.remaining)
        begin, end = (self._cut(jnp.repeat(x, self.group)) for x in (begin, end))
        self.queries = _Queries(self.tiled(q) * self.scale, begin, end)

    def _cut(self, x: Array) -> Array:
        whole = padded(x, self.tiles * _TILE - x.shape[0])
        return whole.reshape(self.tiles, _TILE, *x.shape[1:])

    def tiled(self, x: Array) -> Array:
        """[N, H, D] to [tiles, T, G, D]."""
        rest = (self.kv_heads, x.shape[-1])
        by_group = widened(x).reshape(self.rows, rest[0], self.group, rest[1]).swapaxes(1, 2)
        return self._cut(by_group.reshape(self.rows * self.group, *rest))

    def untiled(self, x: Array) -> Array:
        rest = x.shape[2:]
        flat = lax.slice_in_dim(x.reshape(self.tiles * _TILE, *rest), 0, self.rows * self.group)
        by_head = flat.reshape(self.rows, self.group, *rest).swapaxes(1, 2)
        return by_head.reshape(self.rows, self.kv_heads * self.group, rest[1])

    def over_keys(
        self, queries: _Queries, step: Callable[[_Keys, _State], _State], state: _State
    ) -> _State:
        sees_any = queries.begin < queries.end
        end = jnp.where(sees_any, queries.end, 0).max()
        begin = jnp.where(sees_any, queries.begin, end).min()

        def meet(number: Array, state: _State) -> _State:
            # The last tile moves back to fit, over keys that have been met already.
            new = begin + number * _TILE
            start = jnp.minimum(new, as_index(self.k.shape[0]) - _TILE)
            tiles = (lax.dynamic_slice_in_dim(x, start, _TILE) for x in (self.k, self.v))
            k, v = (widened(x.astype(self._q_dtype)) for x in tiles)
            keys = start + numbers(_TILE)[None]
            is_seen = jnp.maximum(queries.begin, new)[:, None] <= keys
            is_seen &= keys < queries.end[:, None]
            return step(_Keys(start, k, v, is_seen, _dots(queries.q, k)), state)

        return repeat((end - begin + _TILE - 1) // _TILE, meet, state)


def _dots(x: Array, y: Array) -> Array:
    return product("agd,bgd->abg", x, y)


def _weighted_sums(weights: Array, is_seen: Array, rows: Array) -> Array:
    """[A, B, G] by [B, G, D] to [A, G, D], over the pairs that are seen."""

    def by_product() -> Array:
        return product("abg,bgd->agd", where_rows(is_seen, weights), rows)

    def term_by_term() -> Array:
        return where_rows(is_seen, weights[..., None] * rows[None]).sum(1)

    # A weight of 0 does not hide NaN or infinity, which would leak from slack or another segment.
    return lax.cond(largest_in_batch(~jnp.isfinite(rows).all()), term_by_term, by_product)


def _add_at(x: Array, start: Array, tile: Array) -> Array:
    total = lax.dynamic_slice_in_dim(x, start, _TILE) + tile
    return lax.dynamic_update_slice_in_dim(x, total, start, 0)


def _add_by_silu(keys: _Keys, sums: Array) -> Array:
    return sums + _weighted_sums(jax.nn.silu(keys.scores), keys.is_seen, keys.v)


def _add_by_softmax(keys: _Keys, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
    sums, old_peak, total = state
    scores = where_rows(keys.is_seen, keys.scores, -jnp.inf)
    peak = jnp.maximum(old_peak, scores.max(1))
    weights, shrink = jnp.exp(scores - peak[:, None]), jnp.exp(old_peak - peak)
    sums = sums * shrink[..., None] + _weighted_sums(weights, keys.is_seen, keys.v)
    return sums, peak, total * shrink + weights.sum(1)


@lowers(attention.JAGGED_ATTENTION)
def _jagged_attention(silu: bool, **arguments: Any) -> list[Array]:
    problem = _Problem(**arguments)
    heads, dtype = (_TILE, problem.kv_heads), problem.dtype

    def attend(queries: _Queries) -> tuple[Array, Array]:
        sums = jnp.zeros((*heads, problem.v.shape[2]), dtype)
        if silu:
            return problem.over_keys(queries, _add_by_silu, sums), jnp.zeros((*heads, 2), dtype)
        # The peak starts finite, so that scores of -inf get the weight 0.
        start = sums, jnp.full(heads, jnp.finfo(dtype).min, dtype), jnp.zeros(heads, dtype)
        sums, peak, total = problem.over_keys(queries, _add_by_softmax, start)
        inverse = jnp.where(total == 0, 0, 1 / total)
        norms = where_rows(queries.begin < queries.end, jnp.stack([peak, inverse], -1))
        return sums * inverse[..., None], norms

    return [problem.untiled(x) for x in lax.map(attend, problem.queries)]


@lowers(attention.JAGGED_ATTENTION_BACKWARD)
def _jagged_attention_backward(
    out: Array, norms: Array, d_out: Array, silu: bool, **arguments: Any
) -> list[Array]:
    problem, key_rows = _Problem(**arguments), arguments["k"].shape[0]

    def pull_back(by_keys: tuple[Array, Array], tile: Any) -> tuple[tuple[Array, Array], Array]:
        queries, out, norms, d_out = tile
        peak, inverse = norms[:, None, :, 0], norms[:, None, :, 1]
        mean = (out * d_out).sum(-1)[:, None]

        def add(keys: _Keys, gradients: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_weights = _dots(d_out, keys.v)
            if silu:
                gate = jax.nn.sigmoid(keys.scores)
                weights = keys.scores * gate
                d_scores = d_weights * (gate + weights * (1 - gate))
            else:
                weights = jnp.exp(keys.scores - peak) * inverse
                d_scores = weights * (d_weights - mean)
            d_q, d_k, d_v = gradients
            by_k = _weighted_sums(d_scores.swapaxes(0, 1), keys.is_seen.T, queries.q)
            by_v = _weighted_sums(weights.swapaxes(0, 1), keys.is_seen.T, d_out)
            d_q += _weighted_sums(d_scores, keys.is_seen, keys.k)
            return d_q, _add_at(d_k, keys.start, by_k), _add_at(d_v, keys.start, by_v)

        d_q, d_k, d_v = problem.over_keys(queries, add, (jnp.zeros_like(queries.q), *by_keys))
        return (d_k, d_v), d_q * problem.scale

    zeros = jnp.zeros_like(problem.k, problem.dtype), jnp.zeros_like(problem.v, problem.dtype)
    by_keys, d_q = lax.scan(
        pull_back, zeros, (problem.queries, *map(problem.tiled, (out, norms, d_out)))
    )
    return [problem.untiled(d_q), *(lax.slice_in_dim(x, 0, key_rows) for x in by_keys)]
