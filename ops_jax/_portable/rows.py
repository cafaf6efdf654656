"""Moving rows by id and by range."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from ops_core._backend import Size
from ops_core._grouping import Grouping
from ops_core._primitive import widest
from ops_core._primitives import ranges, reduce
from ops_jax._portable.arrays import as_index, clamped_totals, is_within, numbers, take
from ops_jax._portable.groups import Groups, GroupsById, group
from ops_jax._portable.lowering import lowers


@lowers(reduce.GATHER_ROWS)
def _gather_rows(
    table: Array, grouping: Grouping, *, rows: Size, fill: float, **_: Any
) -> list[Array]:
    return [group(grouping, rows, table.shape[0]).spread(table, fill)]


@lowers(ranges.COPY_RANGES)
def _copy_ranges(
    values: Array, starts: Array, offsets: Array, *, capacity: Size, fill: float, **_: Any
) -> list[Array]:
    return [take(values, Groups(offsets, capacity).rows_from(starts), fill)]


@lowers(ranges.SUM_RANGES)
def _sum_ranges(
    values: Array, starts: Array, offsets: Array, *, rows: Size, **_: Any
) -> list[Array]:
    targets = Groups(offsets, values.shape[0]).rows_from(starts)
    return [GroupsById(targets, rows).sum(values)]


@lowers(ranges.KEYED_SELECT_PLAN)
def _keyed_select_plan(
    lengths: Array,
    offsets: Array,
    indices: Array,
    *,
    rows: Size,
    batch_size: Size,
    capacity: Size,
    selected: Size,
    **_: Any,
) -> list[Array]:
    groups = Groups(offsets, rows)
    key, pick = jnp.divmod(numbers(selected), jnp.maximum(as_index(indices.shape[0]), 1))
    index = take(as_index(indices), pick)
    segment = jnp.where(is_within(index, batch_size), key * as_index(batch_size) + index, -1)
    agreed = jnp.where(lengths == groups.counts, groups.counts, 0)
    ends = clamped_totals(take(agreed, segment), widest(lengths, offsets, indices), capacity)
    return [ends[1:] - ends[:-1], take(groups.starts, segment), ends]
