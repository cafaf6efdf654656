"""Makes one device's bad ids or offsets the bad data of all, so that none waits for another."""

from __future__ import annotations

from collections.abc import Sequence

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._distributed.group import Group
from ops_core._primitives.embedding.bags import Bags, Uses
from ops_core._primitives.embedding.lookup import dots


def without_raising(xp: AnyBackend, bags: Bags, heights: Sequence[int]) -> tuple[Uses, Tensor]:
    """The batch's uses, and whether it has bad data."""
    indices, offsets, count = bags.indices, bags.offsets, bags.indices.shape[0]
    faults = (offsets[1:] < offsets[:-1]).sum(0) + ((offsets < 0) | (offsets > count)).sum(0)
    uses = Uses(xp, bags.with_(offsets=xp.where(faults > 0, 0, offsets)), heights)
    if not bags.ignores:
        faults = faults + ((uses.bag >= 0) & ~uses.is_live & (indices != -1)).sum(0)
    return uses, faults > 0


def report_refusal(xp: AnyBackend, devices: Group, like: Tensor) -> None:
    """In place of `agreed`, for a device that is about to raise for its own arguments."""
    devices.max(xp.full((2,), devices.size + 1, "int64", like))


def agreed(
    xp: AnyBackend, devices: Group, bags: Bags, heights: Sequence[int]
) -> tuple[Uses, Tensor, Size]:
    """The batch's uses, whether any device has bad data as `[1]`, and the largest batch size."""
    op, offsets, (uses, has_faults) = bags.op, bags.offsets, without_raising(xp, bags, heights)
    # The first device at fault has the largest mark.
    own_mark = xp.full((1,), devices.size, "int64", offsets) - devices.rank()
    size = xp.full((1,), bags.batch_size, "int64", offsets)
    most = devices.max(xp.concat([xp.where(has_faults, own_mark, 0), size], 0))
    is_bad, is_at_fault = most[:1] > 0, most[:1] == own_mark
    if devices.shapes_agree:
        return uses, is_bad | _checked(xp, devices, bags, heights, is_at_fault), bags.batch_size
    if (mark := xp.read_size(op, "the device at fault", most[0])) > devices.size:
        raise ValueError(f"{op}: another device has refused the shapes or dtypes of its batch")
    if mark > 0:
        _checked(xp, devices, bags, heights, is_at_fault)
    return uses, is_bad, xp.read_size(op, "the batch size", most[1])


def _checked(
    xp: AnyBackend, devices: Group, bags: Bags, heights: Sequence[int], is_at_fault: Tensor
) -> Tensor:
    """Has a kernel check the batch of the device at fault, or else one of zeros, on every device.

    The result is False. A compiler would drop a check that nothing reads.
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
    nothing = xp.full((suspect.batch_size, 0), 0, "float32", is_at_fault)
    return dots(xp, suspect, tables, "", nothing).sum(0) != 0
