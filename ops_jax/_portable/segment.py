"""Reductions, softmax and scans within segments, and their gradients."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ops_core._backend import Size
from ops_core._grouping import Grouping
from ops_core._primitives.segment import center, reduce, scan, softmax, winners
from ops_core._primitives.shared.reciprocal import RECIPROCAL
from ops_jax._portable.shared.arrays import (
    numbers,
    where_rows,
    widened,
)
from ops_jax._portable.shared.groups import Groups, group
from ops_jax._portable.shared.lowering import lowers
from ops_jax._portable.shared.products import product


def _counts(groups: Groups, like: Array) -> Array:
    return groups.counts[:, None].astype(like.dtype)


def _extreme(groups: Groups, x: Array, largest: bool) -> Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        lowest, highest = jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max
        return groups.reduce(lax.max if largest else lax.min, x, lowest if largest else highest)
    return groups.reduce(lax.max if largest else lax.min, x, -jnp.inf if largest else jnp.inf)


def _rescaled(groups: Groups, x: Array) -> tuple[Array, Array]:
    """Divides `x` by a scale for each segment, and returns the scales too.

    They bring the largest magnitude near 1, so that sums and squares stay in range. They are powers
    of two, so the division is exact.
    """
    largest = jnp.zeros((groups.segments, *x.shape[1:]), x.dtype)
    largest = largest.at[groups.ids].max(jnp.abs(x), mode="drop")
    max_exponent = jnp.finfo(x.dtype).maxexp - 2
    exponents, ones = (
        jnp.clip(jnp.frexp(largest)[1], -max_exponent, max_exponent),
        jnp.ones_like(largest),
    )
    return x * groups.spread(jnp.ldexp(ones, -exponents)), jnp.ldexp(ones, exponents)


def _plain_mean(groups: Groups, x: Array) -> Array:
    return groups.sum(x) / jnp.maximum(groups.counts, 1)[:, None].astype(x.dtype)


def _mean(groups: Groups, x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return lax.complex(_mean(groups, x.real), _mean(groups, x.imag))
    x, scales = _rescaled(groups, x)
    return _plain_mean(groups, x) * scales


def _centered(groups: Groups, x: Array) -> Array:
    # Subtracting the first row first cancels exactly any large offset that all rows share.
    x = x - groups.spread(groups.first(x))
    mean = _plain_mean(groups, x)
    return x - groups.spread(jnp.where(jnp.isinf(mean), jnp.nan, mean))


def _variance(groups: Groups, centered: Array, correction: float) -> Array:
    freedom = _counts(groups, centered) - correction
    return jnp.where(freedom > 0, groups.sum(jnp.square(centered)) / freedom, 0)


def _var_or_std(groups: Groups, x: Array, name: str, correction: float) -> Array:
    x, scales = _rescaled(groups, x)
    variance = _variance(groups, _centered(groups, x), correction)
    return (jnp.sqrt(variance) if name == "std" else variance * scales) * scales


def _logsumexp(groups: Groups, x: Array) -> Array:
    row_max = _extreme(groups, x, largest=True)
    shift = jnp.where(jnp.isfinite(row_max), row_max, 0)
    return shift + jnp.log(groups.sum(jnp.exp(x - groups.spread(shift))))


def statistic(
    groups: Groups, x: Array, name: str, fill: float | None, correction: float = 0
) -> Array:
    x = widened(x)
    result = {
        "sum": lambda: groups.sum(x),
        "mean": lambda: _mean(groups, x),
        "prod": lambda: product(groups, x),
        "min": lambda: _extreme(groups, x, largest=False),
        "max": lambda: _extreme(groups, x, largest=True),
        "var": lambda: _var_or_std(groups, x, name, correction),
        "std": lambda: _var_or_std(groups, x, name, correction),
        "logsumexp": lambda: _logsumexp(groups, x),
    }[name]()
    return result if fill is None else where_rows(groups.counts > 0, result, fill)


@lowers(reduce.SEGMENT_REDUCE)
def _segment_reduce(
    data: Array,
    grouping: Grouping,
    *,
    segments: Size,
    reduce: str,
    fill: float | None,
    correction: float,
    **_: Any,
) -> list[Array]:
    groups = group(grouping, data.shape[0], segments)
    return [statistic(groups, data, name, fill, correction) for name in reduce.split(",")]


@lowers(reduce.SEGMENT_COUNT)
def _segment_count(grouping: Grouping, *, rows: Size, segments: Size, **_: Any) -> list[Array]:
    return [group(grouping, rows, segments).counts]


@lowers(center.CENTER_AND_SCALE)
def _center_and_scale(
    data: Array,
    scales: Array,
    grouping: Grouping,
    *,
    standardize: bool,
    correction: float,
    **_: Any,
) -> list[Array]:
    groups = group(grouping, data.shape[0], scales.shape[0])
    x, magnitudes = _rescaled(groups, widened(data))
    centered = _centered(groups, x)
    if standardize:
        deviations = jnp.sqrt(_variance(groups, centered, correction))
        scales = jnp.where(deviations == 0, 0, scales / deviations)
    factors = groups.spread(scales)
    out = centered * factors if standardize else centered * factors * groups.spread(magnitudes)
    return [jnp.where(factors == 0, 0, out)]


@lowers(RECIPROCAL)
def _reciprocal(x: Array, **_: Any) -> list[Array]:
    return [jnp.where(x == 0, 0, 1 / jnp.where(x == 0, 1, x))]


def shares(groups: Groups, is_winner: Array, amounts: Array, has_one_more: Array) -> Array:
    """Each segment's amounts, shared evenly among its winners, and one more where these say so."""
    counts = groups.spread(groups.sum(is_winner.astype(amounts.dtype)))
    counts += has_one_more.astype(amounts.dtype)
    return jnp.where(is_winner, groups.spread(amounts) / counts, 0)


@lowers(winners.SHARE_AMONG_WINNERS)
def _share_among_winners(
    data: Array,
    amounts: Array,
    grouping: Grouping,
    *,
    largest: bool,
    ties_with_zero: bool,
    **_: Any,
) -> list[Array]:
    groups = group(grouping, data.shape[0], amounts.shape[0])
    is_winner = groups.winners(data, largest)
    return [shares(groups, is_winner, widened(amounts), (data == 0) & ties_with_zero)]


@lowers(winners.SEGMENT_ARG_EXTREME)
def _segment_arg_extreme(
    data: Array, grouping: Grouping, *, segments: Size, largest: bool, **_: Any
) -> list[Array]:
    groups = group(grouping, data.shape[0], segments)
    rows = jnp.where(groups.winners(data, largest), numbers(groups.rows)[:, None], groups.rows)
    return [groups.reduce(lax.min, rows, -1)]


@lowers(softmax.SOFTMAX)
def _segment_softmax(
    data: Array, grouping: Grouping, *, segments: Size, log: bool, **_: Any
) -> list[Array]:
    groups, x = group(grouping, data.shape[0], segments), widened(data)
    row_max = _extreme(groups, x, largest=True)
    is_masked = row_max == -jnp.inf
    shifted = x - groups.spread(jnp.where(is_masked, 0, row_max))
    total = jnp.where(is_masked, 1, groups.sum(jnp.exp(shifted)))
    if log:
        return [groups.without_slack(shifted - groups.spread(jnp.log(total)))]
    return [groups.without_slack(jnp.exp(shifted) / groups.spread(total))]


@lowers(softmax.SOFTMAX_GRADIENT)
def _segment_softmax_gradient(
    data: Array, grouping: Grouping, cotangent: Array, *, segments: Size, log: bool, **_: Any
) -> list[Array]:
    groups = group(grouping, data.shape[0], segments)
    y, g = widened(data), widened(cotangent)
    if not log:
        g = jnp.where(y == 0, 0, g)
        return [groups.without_slack(y * (g - groups.spread(groups.sum(y * g))))]
    has_weight = groups.spread(groups.reduce(lax.bitwise_or, y != -jnp.inf, False))
    return [jnp.where(has_weight, g - jnp.exp(y) * groups.spread(groups.sum(g)), 0)]


@lowers(scan.SEGMENT_CUMSUM)
def _segment_cumsum(
    terms: Array,
    grouping: Grouping,
    *,
    segments: Size,
    exclusive: bool,
    reverse: bool,
    **_: Any,
) -> list[Array]:
    groups = group(grouping, terms.shape[0], segments)
    return [groups.scan(lax.add, widened(terms), reverse, 0 if exclusive else None)]


def _compose(earlier: tuple[Array, Array], later: tuple[Array, Array]) -> tuple[Array, Array]:
    """Composes two maps `y -> factor * y + term`. A term of 0 stays 0 under an infinite factor."""
    (factor, term), (later_factor, later_term) = earlier, later
    return later_factor * factor, jnp.where(term == 0, 0, later_factor * term) + later_term


@lowers(scan.SEGMENT_RECURRENCE)
def _segment_recurrence(
    terms: Array,
    factors: Array,
    grouping: Grouping,
    *,
    segments: Size,
    start: int,
    reverse: bool,
    **_: Any,
) -> list[Array]:
    groups = group(grouping, terms.shape[0], segments)
    factor, term = groups.scan(_compose, (factors, terms), reverse, start=(1, 0))
    return [term if start == 0 else factor * start + term]


@lowers(reduce.GATHER_ROWS)
def _gather_rows(
    table: Array, grouping: Grouping, *, rows: Size, fill: float, **_: Any
) -> list[Array]:
    return [group(grouping, rows, table.shape[0]).spread(table, fill)]
