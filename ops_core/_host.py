"""Jagged data in NumPy: from and to Python lists, Arrow and text."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np

from ops_core import _checks as check

NDArray: TypeAlias = np.ndarray[Any, Any]


def joined(lists: Sequence[Any], capacity: int | None) -> tuple[NDArray, NDArray]:
    """Values and offsets."""
    op = "from_lists"
    for i, own in enumerate(lists):
        if not hasattr(own, "__len__") or isinstance(own, (str, bytes, dict)):
            raise TypeError(check.wrong(op, f"lists[{i}]", "be a list or an array", repr(own)))
    offsets = np.cumsum([0, *map(len, lists)], dtype=np.int64)
    arrays = [own for own in lists if hasattr(own, "ndim")]
    try:
        if arrays and len(arrays) >= sum(len(own) > 0 for own in lists):
            values = np.concatenate([own for own in lists if len(own)] or arrays[:1])
        else:
            values = np.array(list(chain.from_iterable(lists)))
    except ValueError as error:
        raise ValueError(check.wrong(op, "lists", "have rows of one shape", "others")) from error
    if values.dtype.kind in "OUSMm":
        raise ValueError(
            check.wrong(op, "lists", "hold numbers of up to 64 bits, and no None", "others")
        )
    if capacity is None:
        return values, offsets
    if check.integer(op, "capacity", capacity) < len(values):
        raise ValueError(f"{op}: capacity = {capacity} is too small for {len(values)} rows")
    slack = np.zeros((capacity - len(values), *values.shape[1:]), values.dtype)
    return np.concatenate([values, slack]), offsets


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
    rows = pa.array(values.reshape(-1))
    for extent in values.shape[:0:-1]:
        rows = pa.FixedSizeListArray.from_arrays(rows, extent)
    return (pa.LargeListArray if offsets.itemsize == 8 else pa.ListArray).from_arrays(offsets, rows)
