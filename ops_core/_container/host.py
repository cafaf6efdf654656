"""Values and offsets in NumPy, for work that needs no kernel and no compiler."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Tensor
from ops_core._sizes import check_result

NDArray: TypeAlias = np.ndarray[Any, Any]


def are_offsets(offsets: NDArray, rows: int) -> bool:
    if offsets.ndim != 1 or offsets.size == 0 or offsets.dtype.kind not in "iu":
        return False
    is_inside = int(offsets[0]) >= 0 and int(offsets[-1]) <= rows
    return is_inside and not np.count_nonzero(offsets[1:] < offsets[:-1])


def index_dtype(x: NDArray) -> type[np.signedinteger[Any]]:
    """The dtype, int32 or int64, to which the ops would convert integers like `x`."""
    return np.int32 if np.can_cast(x.dtype, np.int32) else np.int64


def live_rows(offsets: NDArray, rows: int) -> tuple[slice, NDArray]:
    """The slice of the rows that are not slack, and the offsets rebased to its start."""
    if not are_offsets(offsets, rows):
        raise ValueError(check.wrong("Jagged", "offsets", f"rise within [0, {rows}]", offsets))
    offsets, first = offsets.astype(index_dtype(offsets), copy=False), int(offsets[0])
    return slice(first, int(offsets[-1])), offsets - first if first else offsets


def offsets_of(lengths: NDArray) -> NDArray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def every(offsets: NDArray, step: int) -> tuple[NDArray, NDArray]:
    """The row numbers and the offsets of the segments `[::step]`."""
    starts, lengths = offsets[:-1][::step], np.diff(offsets)[::step]
    taken = offsets_of(lengths)
    rows = np.arange(taken[-1]) + np.repeat(starts - taken[:-1], lengths)
    return rows, taken.astype(offsets.dtype)


def slack_rows(xp: AnyBackend, op: str, values: Tensor, capacity: Any) -> int:
    """How many rows `capacity` leaves after `values`, which may be of any library."""
    rows = values.shape[0]
    if capacity is None:
        return 0
    capacity = check.size(xp, op, "capacity", capacity)
    if capacity < rows:
        raise ValueError(f"{op}: capacity = {capacity} is too small for {rows} rows")
    check_result(xp, op, "capacity", (capacity, *values.shape[1:]), values)
    return capacity - rows


def with_slack(values: NDArray, slack: int) -> NDArray:
    """Copies `values`, and appends `slack` rows of zeros."""
    out = np.zeros((len(values) + slack, *values.shape[1:]), values.dtype)
    out[: len(values)] = values
    return out


def as_integers(op: str, name: str, values: NDArray, dtype: str) -> NDArray:
    """Casts to an integer dtype, and raises if that would change a number."""
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype, copy=False)
    if cast is not values and (changed := cast != values).any():
        raise ValueError(check.wrong(op, name, f"fit {dtype}", values[changed][0]))
    return cast


def spans(offsets: NDArray) -> list[slice]:
    return [slice(*pair) for pair in pairwise(offsets.tolist())]


def shown(rows: NDArray) -> str:
    """Formats the first and last few rows on one line."""
    text = np.array2string(rows, separator=", ", threshold=8, precision=4)
    return " ".join(text.split()).replace("[ ", "[")
