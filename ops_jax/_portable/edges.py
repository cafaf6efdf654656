"""Sums and dot products over edges. Unlike the kernels, these build a row for each edge."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from ops_core._backend import Size
from ops_core._grouping import Grouping
from ops_core._primitives import edges, filters, rectified
from ops_jax._portable.segment import shares, statistic
from ops_jax._portable.shared.arrays import (
    histogram,
    is_within,
    numbers,
    put,
    take,
    where_rows,
    widened,
)
from ops_jax._portable.shared.groups import Groups, GroupsById, group
from ops_jax._portable.shared.lowering import lowers

_BY_SOURCE, _BY_TARGET, _BY_EDGE = range(3)


def _by_target(sources: Array, table: Array, target: Grouping, segments: Size) -> Groups:
    """Groups the edges that have both ends in range by target.

    Prepared edges keep their stored order, which includes every edge that has a target.
    """
    groups = group(target, sources.shape[0], segments)
    if target.prepared:
        return groups
    return GroupsById(jnp.where(is_within(sources, table.shape[0]), groups.ids, -1), segments)


def _identity(reduce: str, dtype: Any) -> float:
    if reduce not in ("min", "max"):
        return 0
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if reduce == "min" else jnp.iinfo(dtype).min
    return jnp.inf if reduce == "min" else -jnp.inf


def _head_width(width: Size, heads: Size) -> Size:
    return 0 if heads == 0 else width // heads


def _by_column(weights: Array, width: Size) -> Array:
    count, heads = weights.shape
    repeated = jnp.broadcast_to(weights[..., None], (count, heads, _head_width(width, heads)))
    return repeated.reshape(count, width)


def _times(x: Array, y: Array) -> Array:
    x, y = widened(x), widened(y)
    dtype = x.dtype if x.dtype.itemsize > y.dtype.itemsize else y.dtype
    return x.astype(dtype) * y.astype(dtype)


def _sum_heads(terms: Array, heads: Size) -> Array:
    count, width = terms.shape
    return terms.reshape(count, heads, _head_width(width, heads)).sum(-1)


@lowers(edges.GATHER_REDUCE)
def _gather_reduce(
    table: Array,
    source: Grouping,
    target: Grouping,
    weights: Array | None = None,
    *,
    segments: Size,
    reduce: str,
    fill: float | None,
    kept_half: int,
    **_: Any,
) -> list[Array]:
    sources, count = source.array, source.array.shape[0]
    terms = widened(take(table, sources))
    if weights is not None:
        if kept_half:
            places = put(count, target.prepared[0], numbers(count))
            weights = take(weights, places + (kept_half - 1) * count)
        terms = _times(terms, _by_column(weights, table.shape[1]))
    groups, has_source = (
        _by_target(sources, table, target, segments),
        is_within(sources, table.shape[0]),
    )
    terms = where_rows(has_source, terms, _identity(reduce, terms.dtype))
    counts = histogram(jnp.where(has_source, groups.ids, -1), segments)
    out = statistic(groups, terms, "sum" if reduce == "mean" else reduce, None)
    if reduce == "mean":
        out /= jnp.maximum(counts, 1)[:, None].astype(out.dtype)
    return [out if fill is None else where_rows(counts > 0, out, fill)]


@lowers(edges.GATHER_DOT)
def _gather_dot(
    a: Array, source: Grouping, target: Grouping, b: Array, *, heads: Size, **_: Any
) -> list[Array]:
    sources = source.array
    groups = _by_target(sources, a, target, b.shape[0])
    terms = _times(take(a, sources), groups.spread(b))
    return [where_rows(groups.is_live & is_within(sources, a.shape[0]), _sum_heads(terms, heads))]


@lowers(edges.GATHER_ADD)
def _gather_add(
    a: Array | None,
    source: Grouping,
    target: Grouping,
    b: Array | None,
    rows: Array | None,
    *,
    sources: Size,
    segments: Size,
    **_: Any,
) -> list[Array]:
    gathered = [take(x, end.array) for x, end in ((a, source), (b, target)) if x is not None]
    terms = [widened(x) for x in (*gathered, rows) if x is not None]
    dtype = max((x.dtype for x in terms), key=lambda dtype: dtype.itemsize)
    is_live = is_within(source.array, sources) & is_within(target.array, segments)
    return [where_rows(is_live, functools.reduce(jnp.add, [x.astype(dtype) for x in terms]))]


@lowers(filters.CONTRACT_FILTER)
def _contract_filter(
    source: Grouping,
    target: Grouping,
    *,
    segments: Size,
    heads: Size,
    shares_filter: bool,
    free: int,
    **given: Any,
) -> list[Array]:
    arrays = {name: x for name, x in given.items() if isinstance(x, Array)}
    dtype = "float64" if any(x.dtype.itemsize == 8 for x in arrays.values()) else "float32"
    arrays = {name: x.astype(dtype) for name, x in arrays.items()}
    a, projection, name = arrays["a"], arrays.get("projection"), filters.FACTORS[free]
    count, width = source.array.shape[0], a.shape[1]
    groups = _by_target(source.array, a, target, segments)
    is_live = groups.is_live & is_within(source.array, a.shape[0])
    matmul = functools.partial(jnp.matmul, precision="highest")
    terms = take(a, source.array)
    if "b" in arrays:
        terms *= groups.spread(arrays["b"])
    if "weights" in arrays:
        terms *= _by_column(arrays["weights"], width)
    repeats = heads if shares_filter else 1
    terms = terms.reshape(count, repeats, _head_width(width, repeats))
    if name in ("b", "weights"):
        rows = arrays["rows"] if projection is None else matmul(arrays["rows"], projection)
        terms = where_rows(is_live, (terms * rows[:, None]).reshape(count, width))
        return [groups.sum(terms) if name == "b" else _sum_heads(terms, heads)]
    terms = where_rows(is_live, terms.sum(1))
    if name == "projection":
        return [matmul(where_rows(is_live, arrays["rows"]).T, terms)]
    return [terms if projection is None else where_rows(is_live, matmul(terms, projection.T))]


@lowers(edges.CONTRACT_WINNERS)
def _contract_winners(
    table: Array,
    source: Grouping,
    target: Grouping,
    weights: Array,
    first: Array,
    second: Array,
    *,
    segments: Size,
    largest: bool,
    free: int,
    ties_with_zero: bool,
    **_: Any,
) -> list[Array]:
    sources, factors = source.array, (first, second)
    groups, width = _by_target(sources, table, target, segments), table.shape[1]
    products = _times(take(table, sources), _by_column(weights, width))
    has_source, worst = is_within(sources, table.shape[0]), -jnp.inf if largest else jnp.inf
    is_winner = groups.winners(where_rows(has_source, products, worst), largest)
    is_winner &= has_source[:, None]
    readers = (lambda x: take(x, sources), groups.spread, lambda x: _by_column(x, width))
    given = [read(x) for read, x in zip(readers[:free] + readers[free + 1 :], factors)]
    ones = jnp.ones((segments, width), products.dtype)
    share = shares(groups, is_winner, ones, (products == 0) & ties_with_zero)
    terms = jnp.where(is_winner, functools.reduce(_times, given, share), 0)
    if free == _BY_EDGE:
        return [_sum_heads(terms, weights.shape[1])]
    by_source = group(source, sources.shape[0], table.shape[0])
    return [(by_source if free == _BY_SOURCE else groups).sum(terms)]


@lowers(rectified.CONTRACT_RECTIFIED)
def _contract_rectified(
    source: Grouping,
    target: Grouping,
    *,
    segments: Size,
    heads: Size,
    free: int,
    own_term: bool,
    slope: float,
    dtype: str,
    **given: Any,
) -> list[Array]:
    arrays = {name: x.astype(dtype) for name, x in given.items() if isinstance(x, Array)}
    (sources, width), count = arrays["a"].shape, source.array.shape[0]
    by_source, by_target = group(source, count, sources), group(target, count, segments)
    is_live = by_source.is_live & by_target.is_live
    matmul = functools.partial(jnp.matmul, precision="highest")

    def rows(prefix: str) -> Array:
        a, b, edge_rows, projection = (arrays.get(prefix + name) for name in rectified.ADDENDS)
        total = jnp.zeros((count, width), dtype) if a is None else by_source.spread(a)
        if b is not None:
            total += by_target.spread(b)
        if edge_rows is not None:
            total += edge_rows if projection is None else matmul(edge_rows, projection)
        return total

    name, gate, terms = rectified.FACTORS[free], rows(""), jnp.ones((count, width), dtype)
    if "weights" in arrays:
        terms = _by_column(arrays["weights"], width)
    if (scales := arrays.get("scales")) is not None:
        terms *= scales if scales.shape[0] == 1 else by_target.spread(scales)
    if name not in rectified.ADDENDS:
        terms *= gate if own_term else rows("term_")
    terms = where_rows(is_live, jnp.where(gate <= 0, 0 if slope == 0 else slope * terms, terms))
    if name == "weights":
        return [_sum_heads(terms, heads)]
    if name == "projection":
        return [matmul(where_rows(is_live, arrays["term_rows"]).T, terms)]
    if name != "rows":
        return [(by_source if name == "a" else by_target).sum(terms)]
    projection = arrays.get("term_projection")
    return [terms if projection is None else where_rows(is_live, matmul(terms, projection.T))]
