"""The row of a hashed table that a 64-bit id reads. Stored tables need it never to change.

An id in `[0, rows)` is its own row, so that hashing twice does no harm. Any other reads the row
`mix(low ^ mix(high ^ 0x1E3779B9)) % rows`, from its two 32-bit words. Only words are needed, as JAX
has no wider integers by default.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Tensor
from ops_core._container.data_checks import zeros_if_below
from ops_core._container.host import NDArray, are_offsets
from ops_core._primitives.jagged.labels import label_rows

_WORD = 0xFFFFFFFF


def _mix(x: Any, mask: Any) -> Any:
    """The factors are below 2**31, so that no product overflows torch's int64."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & mask
    x = (x ^ (x >> 15)) * 0x735A2D97 & mask
    return x ^ (x >> 15)


def _hash(low: Any, high: Any, mask: Any) -> Any:
    return _mix(low ^ _mix(high ^ 0x1E3779B9, mask), mask)


def words_on_host(ids: NDArray) -> NDArray:
    """Adds a last axis with each id's low and high word, which JAX takes whole without x64."""
    return ids.astype("<u8", "C")[..., None].view("<u4")


def rows_on_host(ids: NDArray, rows: int) -> NDArray:
    bits = ids.astype(np.uint64)
    low, high = bits.astype(np.uint32), (bits >> np.uint64(32)).astype(np.uint32)
    return np.where(bits < rows, low, _hash(low, high, np.uint32(_WORD)) % np.uint32(rows))


def are_rows(heights: Sequence[int], ids: NDArray, offsets: NDArray) -> bool:
    """Whether a batch is well formed and surely needs no hashing, as one from `batch` does not."""
    if ids.ndim != 1 or ids.dtype.kind != "i" or offsets.ndim != 1 or len(offsets) <= len(heights):
        return False
    starts = offsets[:: (len(offsets) - 1) // len(heights)]
    if len(starts) != len(heights) + 1 or not are_offsets(starts, len(ids)):
        return False
    # Negative ids are above every limit when they are read as unsigned.
    live = ids[starts[0] : starts[-1]].astype(np.int64, copy=False).view(np.uint64)
    limits = np.array(heights, np.uint64) - np.uint64(1)
    return bool((live <= limits.repeat(np.diff(starts).astype(np.int64))).all())


def _heights(*heights: int) -> list[tuple[Sequence[int], tuple[int, ...]]]:
    return [([*heights, 0], (len(heights) + 1,))]  # Slack has the feature -1, and reads the 0.


def _words(xp: AnyBackend, op: str, indices: Any, word: str) -> tuple[Tensor, Tensor, Tensor]:
    """The ids as indices, which saturate if those are narrower, and their low and high words."""
    is_on_host = type(indices) is np.ndarray and indices.ndim == 1 and indices.dtype.kind in "iu"
    if word == "uint32" and is_on_host:
        indices = words_on_host(indices)
    raw = xp.array(op, "indices", indices)
    if word == "uint32" and raw.shape[1:] == (2,) and xp.dtype(raw) == word:
        low, high, ids = raw[:, 0], raw[:, 1], xp.cast(raw[:, 0], "int64")
        if ids.dtype.itemsize == 8:
            return ids | xp.cast(high, "int64") << 32, low, high
        return xp.where(xp.cast(ids >> 31, word) == high, ids, 2**31 - 1), low, high
    ids, mask = check.index(xp, op, "indices", raw), _mask(word)
    if raw.dtype.itemsize == 8 or word == "int64":
        raw = xp.cast(raw, "int64")
        return ids, xp.cast(raw, word) & mask, xp.cast(raw >> 32, word) & mask
    return ids, xp.cast(raw, word), xp.cast(raw < 0, word) * mask


def _mask(word: str) -> Any:
    return _WORD if word == "int64" else np.uint32(_WORD)


def _may_be_cut(xp: AnyBackend, op: str, indices: Any) -> bool:
    """Without x64, JAX drops the high words of 64-bit ids in silence, as they enter `jit`."""
    if isinstance(indices, np.ndarray):
        return False
    raw = xp.array(op, "indices", indices)
    return raw.ndim == 1 and raw.dtype.itemsize == xp.cast(raw[:0], "int64").dtype.itemsize == 4


def rows_of(
    xp: AnyBackend,
    op: str,
    heights: Sequence[int],
    indices: Any,
    offsets: Any,
    word: str,
    agreed: Callable[[Tensor], Tensor] = lambda count: count,
) -> Tensor:
    """A batch's ids, with those of hashed tables replaced by their rows.

    Args:
        heights: For each feature, the rows of its table if that is hashed, and otherwise 0.
        indices: The ids, or in JAX also their low and high words, as `[N, 2]` of uint32.
        word: The dtype in which the framework does arithmetic on 32-bit words.
        agreed: Gives every device the same count of refused ids, so that all raise or none.
    """
    ids, low, high = _words(xp, op, indices, word)
    bounds, count = check.offsets(xp, op, "offsets", offsets), len(heights)
    starts = bounds[xp.arange(count + 1, bounds.dtype, bounds) * ((bounds.shape[0] - 1) // count)]
    features = label_rows(xp, starts, ids.shape[0], f"{op}: offsets")
    rows = xp.cast(xp.constants(_heights, tuple(heights), ids)[0][features], word)
    is_kept = (rows == 0) | ((high == 0) & (low < rows))
    if word == "uint32" and _may_be_cut(xp, op, indices):
        problem = (
            f"{op}: raw ids may have been cut to 32 bits, as jax_enable_x64 is off. Make the batch "
            "with `batch`, or pass int64 ids as `ids[..., None].view('uint32')`. Their count"
        )
        refused = agreed(xp.cast((~is_kept).sum(), "int32")[None])
        return ids + zeros_if_below(xp, refused, 1, problem)
    hashed = _hash(low, high, _mask(word)) % xp.where(is_kept, 1, rows)
    return xp.where(is_kept, ids, xp.cast(hashed, ids.dtype))
