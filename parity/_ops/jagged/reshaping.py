"""Select, slice, mask, concat and split. The references work on Python lists of row numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from parity._op import ANY_DTYPE, Args, Op, moved_gradient, widest_index
from parity._scenarios import Draw
from parity._tree import NDArray

_Jagged = tuple[NDArray, NDArray]


def _segments(offsets: NDArray) -> list[range]:
    return [range(start, end) for start, end in pairwise(offsets.tolist())]


def _packed(
    values: NDArray, segments: Sequence[Sequence[int]], dtype: Any, capacity: int | None
) -> _Jagged:
    rows = np.fromiter(chain.from_iterable(segments), np.int64)
    out = np.zeros((len(rows) if capacity is None else capacity, *values.shape[1:]), values.dtype)
    out[: len(rows)] = values[rows]
    return out, np.cumsum([0, *map(len, segments)]).astype(dtype)


def _each(numbers: int | NDArray, offsets: NDArray) -> list[int]:
    return np.broadcast_to(numbers, len(offsets) - 1).tolist()


def _select(
    values: NDArray, offsets: NDArray, indices: NDArray, capacity: int | None = None
) -> _Jagged:
    segments = [*_segments(offsets), range(0)]
    return _packed(values, [segments[i] for i in indices.tolist()], offsets.dtype, capacity)


def _slice(
    values: NDArray, offsets: NDArray, start: Any, length: Any, capacity: int | None = None
) -> _Jagged:
    cuts = zip(_segments(offsets), _each(start, offsets), _each(length, offsets))
    return _packed(values, [x[first:][:count] for x, first, count in cuts], offsets.dtype, capacity)


def _mask(values: NDArray, offsets: NDArray, mask: NDArray, capacity: int | None = None) -> _Jagged:
    keeps = mask.tolist()
    kept = [[row for row in x if keeps[row]] for x in _segments(offsets)]
    return _packed(values, kept, offsets.dtype, capacity)


def _concat(values_list: list[NDArray], offsets_list: list[NDArray]) -> _Jagged:
    firsts = np.cumsum([0, *map(len, values_list)])
    parts = [_segments(offsets + first) for offsets, first in zip(offsets_list, firsts)]
    joined = [list(chain(*pieces)) for pieces in zip(*parts, strict=True)]
    return _packed(np.concatenate(values_list), joined, widest_index(*offsets_list), firsts[-1])


def _split(
    values: NDArray, offsets: NDArray, left_lengths: Any, capacities: Any = (None, None)
) -> tuple[_Jagged, _Jagged]:
    cuts = list(zip(_segments(offsets), _each(left_lengths, offsets)))
    heads = _packed(values, [x[:count] for x, count in cuts], offsets.dtype, capacities[0])
    return heads, _packed(values, [x[count:] for x, count in cuts], offsets.dtype, capacities[1])


def _jagged(draw: Draw) -> Args:
    return {"values": draw.jagged(*draw.trailing), "offsets": draw.index(draw.offsets)}


def _room_for(draw: Draw, result: _Jagged) -> int:
    rows = len(result[0])
    return (rows // 128 + 1) * 128 if draw.scenario.slack else rows


def _with_capacity(draw: Draw, reference: Callable[..., _Jagged], **others: Any) -> Args:
    args = _jagged(draw) | others
    return args | {"capacity": _room_for(draw, reference(**args))}


def _counts(draw: Draw) -> NDArray:
    """For each segment, a number of rows from none to a few more than it has."""
    return draw.rng.integers(0, draw.lengths + 3)


def _build_select(draw: Draw) -> Args:
    indices = draw.picks(draw.segments + 1, draw.segments + 2) - 1
    indices[0] = draw.lengths.argmax() if draw.segments else -1
    return _with_capacity(draw, _select, indices=draw.index(indices))


def _build_slice(draw: Draw, arrays: bool) -> Args:
    if not arrays:
        return _with_capacity(draw, _slice, start=-3, length=2)
    start = _counts(draw) - _counts(draw)
    return _with_capacity(draw, _slice, start=draw.index(start), length=draw.index(_counts(draw)))


def _build_mask(draw: Draw) -> Args:
    return _with_capacity(draw, _mask, mask=draw.rng.random(draw.rows) < 0.6)


def _build_concat(draw: Draw) -> Args:
    values_list, offsets_list = [draw.jagged(*draw.trailing)], [draw.index(draw.offsets)]
    for lengths in (draw.rng.permutation(draw.lengths), np.sign(draw.longest) + 0 * draw.lengths):
        offsets_list.append(draw.index(np.cumsum([0, *lengths])))
        values_list.append(draw.values(int(lengths.sum()), *draw.trailing))
    return {"values_list": values_list, "offsets_list": offsets_list}


def _build_split(draw: Draw) -> Args:
    args = _jagged(draw) | {"left_lengths": draw.index(_counts(draw))}
    return args | {"capacities": [_room_for(draw, side) for side in _split(**args)]}


def _entry(name: str, build: Callable[..., Args], reference: Any, **others: Any) -> Op:
    return Op(
        name,
        build,
        reference,
        moved_gradient(reference),
        dtypes=ANY_DTYPE,
        exact=True,
        result_offsets=lambda results: results[1],
        **others,
    )


OPS = [
    _entry(
        "jagged_select",
        _build_select,
        _select,
        capacities=["capacity"],
        checked=["offsets", "indices"],
    ),
    _entry(
        "jagged_slice",
        _build_slice,
        _slice,
        variants=[{"arrays": True}, {"arrays": False}],
        capacities=["capacity"],
        checked=["offsets", "length"],
    ),
    _entry("jagged_mask", _build_mask, _mask, capacities=["capacity"], checked=["offsets"]),
    _entry("jagged_concat", _build_concat, _concat, checked=["offsets_list"]),
    _entry(
        "jagged_split",
        _build_split,
        _split,
        capacities=["capacities"],
        checked=["offsets", "left_lengths"],
    ),
]
