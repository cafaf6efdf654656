"""The sizes of results, checked before anything is allocated."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Size, Tensor

# A result of over a tebibyte is a mistake, and an allocator is a poor judge: it may grant the
# request and let the process die of it later.
LARGEST_RESULT = 2**40


def check_result(xp: AnyBackend, op: str, name: str, shape: Sequence[Size], like: Tensor) -> None:
    """Refuses a result of an absurd `shape`, for which the argument `name` is to blame."""
    total = like.dtype.itemsize
    for extent in shape:
        if xp.is_static(extent):
            total *= extent
    if total > LARGEST_RESULT:
        expected = f"give a result of at most {LARGEST_RESULT} bytes"
        raise ValueError(check.wrong(op, name, expected, f"one of shape {tuple(shape)}"))


def given_capacity(xp: AnyBackend, op: str, name: str, capacity: Any) -> Size:
    """The capacity that a plan has to keep to, or -1 for none."""
    return -1 if capacity is None else check.size(xp, op, name, capacity)


def result_rows(
    xp: AnyBackend, op: str, name: str, capacity: Any, offsets: Tensor, like: Tensor
) -> Size:
    """The user's `capacity`, or else the last of `offsets`, for rows like those of `like`."""
    rows = check.size_or_read(xp, op, name, capacity, lambda: offsets[-1])
    check_result(xp, op, name, (rows, *like.shape[1:]), like)
    return rows
