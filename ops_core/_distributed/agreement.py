"""Has all devices raise for one's bad batch, or the others would hang in their next collective."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._distributed.group import Group
from ops_core._ops.embedding.hashing import rows_of
from ops_core._ops.embedding.schema import Schema
from ops_core._primitives.embedding.bags import Bags, Uses
from ops_core._primitives.embedding.lookup import dots


def _harmless(xp: AnyBackend, offsets: Tensor, count: Size) -> tuple[Tensor, Tensor]:
    """The offsets of `count` ids, or zeros if any is bad, and the number of bad ones."""
    faults = (offsets[1:] < offsets[:-1]).sum(0) + ((offsets < 0) | (offsets > count)).sum(0)
    return xp.where(faults > 0, 0, offsets), faults


def hashed_rows(
    xp: AnyBackend, devices: Group, schema: Schema, indices: Any, offsets: Any, word: str
) -> Tensor:
    """`hashing.rows_of`, which no device fails alone. Bad offsets are left for `agreed`."""
    op, raw = schema.op, xp.array(schema.op, "indices", indices)
    count = raw.shape[0] if raw.ndim else 0
    bounds = _harmless(xp, check.offsets(xp, op, "offsets", offsets), count)[0]
    return rows_of(xp, op, schema.hashed, raw, bounds, word, devices.max)


def without_raising(xp: AnyBackend, bags: Bags, heights: Sequence[int]) -> tuple[Uses, Tensor]:
    """Returns the batch's `Uses`, and a flag for bad data, without letting any kernel report it."""
    indices = bags.indices
    offsets, faults = _harmless(xp, bags.offsets, indices.shape[0])
    uses = Uses(xp, bags.with_(offsets=offsets), heights)
    if not bags.ignores:
        faults = faults + ((uses.bag >= 0) & ~uses.is_live & (indices != -1)).sum(0)
    return uses, faults > 0


def report_refusal(xp: AnyBackend, devices: Group, like: Tensor) -> None:
    """Joins the collective of `agreed` for a device that refuses its arguments, so all raise."""
    devices.max(xp.full((2,), devices.size + 1, "int64", like))


def agreed(
    xp: AnyBackend, devices: Group, bags: Bags, heights: Sequence[int]
) -> tuple[Uses, Tensor, Size]:
    """Returns the `Uses`, a `[1]` flag for bad data on any device, and the largest batch size."""
    op, offsets, (uses, has_faults) = bags.op, bags.offsets, without_raising(xp, bags, heights)
    # Lower ranks have larger marks, so the maximum identifies the first device with bad data.
    local_mark = xp.full((1,), devices.size, "int64", offsets) - devices.rank()
    size = xp.full((1,), bags.batch_size(), "int64", offsets)
    maxima = devices.max(xp.concat([xp.where(has_faults, local_mark, 0), size], 0))
    is_bad, is_at_fault = maxima[:1] > 0, maxima[:1] == local_mark
    if devices.shapes_agree:
        return uses, is_bad | _checked(xp, devices, bags, heights, is_at_fault), bags.batch_size()
    if (mark := xp.read_size(op, "the device at fault", maxima[0])) > devices.size:
        raise ValueError(f"{op}: another device has refused the shapes or dtypes of its batch")
    if mark > 0:
        _checked(xp, devices, bags, heights, is_at_fault)
    return uses, is_bad, xp.read_size(op, "the batch size", maxima[1])


def _checked(
    xp: AnyBackend, devices: Group, bags: Bags, heights: Sequence[int], is_at_fault: Tensor
) -> Tensor:
    """Sends the faulty device's batch to every device, where a kernel reports the same error.

    If no device is at fault, the kernel checks a batch of zeros. The result is always False. The
    caller must still use it, as a compiler drops a check whose result is never read.
    """

    def shared(x: Tensor) -> Tensor:
        if not devices.shapes_agree:
            size = devices.sum(xp.where(is_at_fault, xp.full((1,), x.shape[0], "int64", x), 0))
            size = xp.read_size(bags.op, "the batch at fault", size[0])
            x = xp.cast(x, "int64") if size == x.shape[0] else xp.full((size,), 0, "int64", x)
        return devices.sum(xp.where(is_at_fault, x, 0))

    sums = bags.reduce.replace("none", "sum")
    suspect = bags.with_(indices=shared(bags.indices), offsets=shared(bags.offsets), reduce=sums)
    tables = [xp.full((rows, 0), 0, "float32", is_at_fault) for rows in heights]
    nothing = xp.full((suspect.batch_size(), 0), 0, "float32", is_at_fault)
    return dots(xp, suspect, tables, "", nothing).sum(0) != 0
