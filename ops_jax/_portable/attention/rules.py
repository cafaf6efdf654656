"""Attention's mask and its changes to scores, as mask.h and scores.h have them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ops_core._backend import Size
from ops_core._declaration import Call
from ops_jax._portable.shared.arrays import as_index, take
from ops_jax._portable.shared.groups import Groups
from ops_jax._portable.shared.hash import mixed


class Sight(NamedTuple):
    """For each query, in rows of k: it sees `begin:end`, and `own` unless that is negative."""

    begin: Array
    end: Array
    own_plus_one: Array  # So that a query of zeros sees nothing.
    own_place: Array  # The row at its position, which need not be in its segment.

    @property
    def own(self) -> Array:
        return self.own_plus_one - 1

    def sees(self, keys: Array) -> Array:
        is_inside = (self.begin[:, None] <= keys) & (keys < self.end[:, None])
        return is_inside | (keys == self.own[:, None])


def sight_of(call: Call, queries: Groups) -> Sight:
    segments = Groups(call.kv_offsets, call.k.shape[0])
    keys = segments.counts
    if call.kv_lengths is not None:
        keys = jnp.clip(as_index(call.kv_lengths), 0, keys)
    history = keys
    if call.num_targets is not None:
        history = keys - jnp.clip(as_index(call.num_targets), 0, keys)
    start, keys, history = map(queries.spread, (segments.starts, keys, history))
    position = keys - 1 - queries.remaining
    far = call.q.shape[0] + call.k.shape[0]

    def bounded(limit: Size) -> Array:
        is_far = isinstance(limit, int) and not 0 <= limit < jnp.iinfo(start.dtype).max
        return as_index(far if is_far else jax.core.min_dim(limit, far))

    left, right, context = map(bounded, (call.left, 0 if call.causal else call.right, call.context))

    def stand(x: Array | int) -> Array:
        return jnp.where(x < 0, x, jnp.minimum(jnp.maximum(x, context - 1), history))

    own, first = stand(position), stand(0)
    is_context = (position >= 0) & (position < context)
    begin = jnp.where(is_context | (own - first <= left), 0, own - left)
    end = jnp.where(first - own > right, 0, own + 1 + jnp.minimum(right, history - own - 1))
    end = jnp.where(is_context, history, end)
    itself = jnp.where(position >= history, start + position + 1, 0)
    return Sight(
        *map(queries.without_slack, (start + begin, start + end, itself, start + position))
    )


class Changes:
    """For queries with these `rows`, `heads [queries, G]` and `places`, and these rows of k."""

    def __init__(self, call: Call, rows: Array, heads: Array, places: Array, keys: Array) -> None:
        self._call, self._rows, self._heads, self._keys = call, rows, heads[:, None], keys
        self._columns = {}
        if call.position_bias is not None:
            reach = as_index(call.position_bias.shape[1] // 2)
            self._columns["position_bias"] = jnp.clip(keys - places[:, None], -reach, reach) + reach
        if call.time_bias is not None:
            own = as_index(take(call.timestamps, rows))[:, None]
            other = as_index(take(call.kv_timestamps, keys))
            gaps = jnp.maximum(own, other) - jnp.minimum(own, other)
            gaps = jnp.where(gaps < 0, jnp.iinfo(gaps.dtype).max, gaps)
            self._columns["time_bias"] = jnp.searchsorted(
                as_index(call.time_boundaries), gaps, side="right"
            )

    def _entries(self, name: str) -> tuple[Array, Array]:
        table = getattr(self._call, name)
        return self._heads % as_index(table.shape[0]), self._columns[name][..., None]

    def changed(self, scores: Array) -> tuple[Array, Array | float]:
        """The scores `[queries, keys, G]`, and the slopes of their cap."""
        slopes: Array | float = 1
        if cap := float(self._call.softcap):
            power = jnp.exp(-2 * abs(scores / cap))
            scores, slopes = cap * jnp.tanh(scores / cap), 4 * power / (1 + power) ** 2
        for name in self._columns:
            scores += getattr(self._call, name)[self._entries(name)]
        return scores, slopes

    def by_entry(self, name: str, d_scores: Array) -> Array:
        """The gradient of a table. A query's terms are summed apart, as a scatter adds in turn."""
        table, (rows, columns) = getattr(self._call, name), self._entries(name)
        lines = jnp.arange(len(d_scores))[:, None, None]
        zeros = jnp.zeros((len(d_scores), *table.shape), table.dtype)
        return zeros.at[lines, rows, columns].add(d_scores).sum(0)

    def dropped(self, weights: Array) -> Array:
        rate, seed = self._call.dropout, self._call.seed
        if not rate:
            return weights
        sign = seed[0] >> 31 >> 1
        low, high, heads, rows, keys = (
            x.astype(jnp.uint32)
            for x in (
                seed[0],
                seed[1] if len(seed) > 1 else sign,
                self._heads,
                self._rows,
                self._keys,
            )
        )
        of_heads = mixed(mixed(mixed(low + jnp.uint32(0x9E3779B9)) + high) + heads)
        of_keys = mixed(mixed(mixed(high + jnp.uint32(0x7F4A7C15)) + low) ^ keys)
        bits = mixed(mixed(of_heads + rows[:, None, None]) ^ of_keys[:, None])
        keeps = bits >= jnp.uint32(int(rate * 2**32))
        return weights * jnp.where(keeps, 1 / (1 - rate), 0).astype(weights.dtype)
