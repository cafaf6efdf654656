"""Jagged data in NumPy: from and to Python lists, Arrow and text."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np

from ops_core import _checks as check

NDArray: TypeAlias = np.ndarray[Any, Any]


def offsets_of(lists: Sequence[Any], capacity: int | None) -> tuple[NDArray, int]:
    """And the rows of slack that `capacity` leaves."""
    op = "from_lists"
    for i, own in enumerate(lists):
        if not hasattr(own, "__len__") or isinstance(own, (str, bytes, dict, np.ma.MaskedArray)):
            expected = "be a list, or an array without a mask"
            raise TypeError(check.wrong(op, f"lists[{i}]", expected, type(own).__name__))
    offsets = np.cumsum([0, *map(len, lists)], dtype=np.int64)
    if capacity is not None and check.integer(op, "capacity", capacity) < offsets[-1]:
        raise ValueError(f"{op}: capacity = {capacity} is too small for {offsets[-1]} rows")
    return offsets, 0 if capacity is None else int(capacity - offsets[-1])


def joined(lists: Sequence[Any], slack: int) -> NDArray:
    op, used = "from_lists", [own for own in lists if len(own)]
    arrays = [own for own in used or lists if hasattr(own, "ndim")]
    try:
        if arrays and len(arrays) >= len(used):
            values = np.concatenate(used or arrays[:1])
        else:
            values = np.array(list(chain.from_iterable(used)))
    except ValueError as error:
        raise ValueError(check.wrong(op, "lists", "have rows of one shape", "others")) from error
    if values.dtype.kind == "f" and used and np.asarray(used[0][0]).dtype.kind in "iu":
        values = _exactly(used, values)
    if values.dtype.kind in "OUSMm":
        expected = "hold numbers of up to 64 bits, and no None"
        raise ValueError(check.wrong(op, "lists", expected, "others"))
    values = values.view(values.dtype.name) if values.dtype.isnative else values  # Not "long long".
    zeros = np.zeros((slack, *values.shape[1:]), values.dtype)
    return np.concatenate([values, zeros]) if slack else values


def _exactly(lists: Sequence[Any], rounded: NDArray) -> NDArray:
    """NumPy joins signed and unsigned 64-bit integers as floats."""
    exact = np.concatenate([np.array(own, object) for own in lists])
    if not all(isinstance(x, (int, np.integer)) for x in exact.flat):
        return rounded
    numbers = [int(x) for x in exact.flat]
    fitting = (
        x
        for x in (np.int64, np.uint64)
        if np.iinfo(x).min <= min(numbers) and max(numbers) <= np.iinfo(x).max
    )
    return np.array(numbers, next(fitting, object)).reshape(exact.shape)


def bounds(offsets: NDArray, rows: int) -> list[int]:
    if not _are_good(offsets, rows):
        raise ValueError(check.wrong("Jagged", "offsets", f"rise within [0, {rows}]", offsets))
    return offsets.tolist()


def _are_good(offsets: NDArray, rows: int) -> bool:
    is_vector = offsets.ndim == 1 and offsets.dtype.kind in "iu"
    return is_vector and bool((np.diff([0, *offsets.tolist(), rows]) >= 0).all())


def shown(values: NDArray, offsets: NDArray) -> str | None:
    """The first and last few rows of the first and last few segments, if those can be told."""
    if values.ndim == 0 or not _are_good(offsets, len(values)):
        return None
    spans = list(pairwise(offsets.tolist()))
    options: dict[str, Any] = {"separator": ", ", "threshold": 8, "precision": 4}
    texts = [
        " ".join(np.array2string(values[begin:end], **options).split()).replace("[ ", "[")
        for begin, end in (spans if len(spans) <= 8 else spans[:3] + spans[-3:])
    ]
    return f"[{', '.join(texts if len(spans) <= 8 else [*texts[:3], '...', *texts[3:]])}]"


def from_arrow(lists: Any) -> tuple[NDArray, NDArray]:
    import pyarrow as pa

    op = "from_arrow"
    if isinstance(lists, pa.ChunkedArray):
        lists = lists.chunk(0) if lists.num_chunks == 1 else lists.combine_chunks()
    if isinstance(lists, pa.FixedSizeListArray):
        offsets = np.arange(len(lists) + 1) * lists.type.list_size
    elif isinstance(lists, (pa.ListArray, pa.LargeListArray)):
        offsets = lists.offsets.to_numpy() if len(lists) else np.zeros(1, np.int32)
    else:
        got = getattr(lists, "type", type(lists).__name__)
        raise TypeError(check.wrong(op, "lists", "be an Arrow array of lists", got))
    levels = [lists, lists.flatten()]
    while isinstance(levels[-1], pa.FixedSizeListArray):
        levels.append(levels[-1].flatten())
    if nulls := next((level.null_count for level in levels if level.null_count), 0):
        raise ValueError(check.wrong(op, "lists", "have no nulls: use fill_null first", nulls))
    kind = levels[-1].type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise TypeError(check.wrong(op, "lists", "hold numbers or bools", kind))
    shape = len(levels[1]), *(level.type.list_size for level in levels[1:-1])
    values = levels[-1].to_numpy(zero_copy_only=False).reshape(shape)
    return values, offsets - offsets[0] if offsets[0] else offsets


def to_arrow(values: NDArray, offsets: NDArray) -> Any:
    import pyarrow as pa

    bounds(offsets, len(values))
    rows = pa.array(
        values.reshape(-1).astype("f4") if values.dtype.name == "bfloat16" else values.reshape(-1)
    )
    for extent in values.shape[:0:-1]:
        rows = pa.FixedSizeListArray.from_arrays(rows, extent)
    return (pa.LargeListArray if offsets.itemsize == 8 else pa.ListArray).from_arrays(offsets, rows)
