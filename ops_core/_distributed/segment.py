"""Segment ops over rows that are split across devices."""

from __future__ import annotations

from typing import Any

from ops_core import _checks as check
from ops_core._arrays import as_matrix, with_rows_like
from ops_core._backend import Array, ArrayLike, Tensor
from ops_core._distributed.combine import SplitSegments, agreed_count
from ops_core._distributed.group import AnyGroupBackend, GroupBackend
from ops_core._prepared import Segments
from ops_core._segments import in_mode, segmented
from ops_core._sizes import check_result


def _combined(
    xp: AnyGroupBackend, name: str, given: Any, group: Any, mode: Any = None, fill: Any = None
) -> Tensor:
    op = f"segment_{name}"
    data, segment_ids, num_segments, are_sorted, unique, offsets = given
    devices = xp.group(op, group)
    count = agreed_count(xp, devices, op, segment_ids, num_segments, offsets)
    dtypes = check.FLOATS if name in ("mean", "softmax") else check.NUMBERS
    x, keys, count = segmented(
        xp, op, dtypes, data, segment_ids, count, are_sorted, unique, offsets
    )
    check_result(xp, op, "num_segments", (count, *x.shape[1:]), x)
    keys = in_mode(xp, op, mode, keys, count)
    if fill is not None:
        fill = check.fill(xp, op, "fill_value", fill, xp.dtype(x))
    segments, rows = SplitSegments(xp, devices, keys, x.shape[0], count), as_matrix(x)
    out = segments.softmax(rows) if name == "softmax" else segments.reduce(rows, name, fill)
    return with_rows_like(xp.cast(out, x.dtype), x)


def segment_sum(
    xp: GroupBackend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    group: Any = None,
) -> Array:
    """Sums each segment's rows over all devices of `group`. Every device gets the result.

    Each device passes its own rows, and ids or offsets for those rows alone. Segments are numbered
    alike everywhere. `group` is a mesh axis name in JAX, or a tuple of them, and in torch a process
    group, with None for the default one. All segment ops of this module take these arguments.
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _combined(xp, "sum", given, group, mode)


def segment_mean(
    xp: GroupBackend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    fill_value: float = 0,
    group: Any = None,
) -> Array:
    """Averages each segment's rows over all devices of `group`. Every device gets the result.

    A segment that is empty on all of them gives `fill_value`.
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _combined(xp, "mean", given, group, mode, fill_value)


def segment_min(
    xp: GroupBackend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    fill_value: float | None = None,
    group: Any = None,
) -> Array:
    """Each segment's smallest value on any device of `group`. Every device gets the result.

    A segment that is empty on all of them gives `fill_value`, or with None the dtype's largest
    value. NaN propagates, and ties share the gradient evenly, wherever they lie.
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _combined(xp, "min", given, group, mode, fill_value)


def segment_max(
    xp: GroupBackend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    fill_value: float | None = None,
    group: Any = None,
) -> Array:
    """Each segment's largest value on any device of `group`. Every device gets the result.

    A segment that is empty on all of them gives `fill_value`, or with None the dtype's smallest
    value. NaN propagates, and ties share the gradient evenly, wherever they lie.
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _combined(xp, "max", given, group, mode, fill_value)


def segment_softmax(
    xp: GroupBackend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    *,
    offsets: ArrayLike | None = None,
    group: Any = None,
) -> Array:
    """Softmax within segments that span the devices of `group`. Each gets its own rows.

    A segment that is all -inf gives 0.
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _combined(xp, "softmax", given, group)
