"""Sharded embedding tables. Devices exchange ids and pooled rows, and never the tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ops_core import _checks as check
from ops_core._backend import Size, Tensor
from ops_core._distributed.agreement import agreed, hashed_rows, report_refusal
from ops_core._distributed.exchange import jagged_all_to_all
from ops_core._distributed.group import AnyGroupBackend, Group
from ops_core._distributed.placement import Piece, Placement, Stack
from ops_core._grouping import Grouping
from ops_core._ops.embedding.arguments import checked_bags, checked_cotangent
from ops_core._ops.embedding.lookups import lookup
from ops_core._ops.embedding.optimizers import Optimizer, State
from ops_core._ops.embedding.schema import Schema, check_table
from ops_core._ops.embedding.updates import update
from ops_core._ops.sorting import group_by
from ops_core._primitives.regroup import REGROUP
from ops_core._primitives.segment.reduce import gather_rows, sum_rows

_OP = "Sharding"


class Routed(NamedTuple):
    """The ids that a device has received, and the route along which to send their gradients."""

    indices: Any
    offsets: Any
    weights: Any
    order: Any  # The positions in this device's batch, in the order in which they were sent.
    sent_offsets: Any
    own_batch: Any  # An empty `[B, 0]` array, whose shape records this device's batch size.
    is_bad: Any


class Sharding:
    """Says where the rows of some tables lie, and looks up and updates them there.

    `tables`, `features`, `reduce`, `dtype`, `out_of_range` and `hashed` are those of
    `nn.EmbeddingTables`. `placement` is "rows", to split each table evenly; "tables", to give each
    whole to one device so that their bytes are even; or "auto", to split only those that are too
    large for that. A mapping by table may hold any of these, or the number of a device, and leaves
    the other tables at "rows".

    Each of the `devices` holds one array for each of `stacks`. All make the same calls, with a
    `group` as in the rest of this module. `pair_capacity` is the most ids that a device sends to
    any other. The default is all of its ids in JAX, and in torch the most that any device sends.
    """

    _xp: ClassVar[AnyGroupBackend]  # Each front end has a subclass that sets these.
    _word: ClassVar[str]  # The dtype in which it hashes ids.

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        devices: int,
        *,
        placement: str | Mapping[str, str | int] = "rows",
        features: Mapping[str, str] | None = None,
        reduce: str | Mapping[str, str] = "sum",
        dtype: Any = "float32",
        out_of_range: str = "raise",
        hashed: bool | Mapping[str, bool] = False,
        pair_capacity: int | None = None,
    ) -> None:
        schema = Schema.of(
            self._xp,
            _OP,
            tables,
            features,
            reduce,
            dtype,
            out_of_range,
            is_sharded=True,
            hashed=hashed,
        )
        self._schema, self._placement = schema, Placement.of(schema, devices, placement)
        for stack in self.stacks:
            check_table(self._xp, _OP, "tables", (stack.rows, stack.width), stack.dtype)
        self._pair_capacity = pair_capacity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sharding) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._placement)

    @property
    def stacks(self) -> list[Stack]:
        """The `(rows, width, dtype)` of each array that a device holds."""
        return self._placement.stacks

    def pieces(self, device: int) -> list[Piece]:
        """What a device holds, as `(table, first, rows, stack, start)`.

        That table's rows `first : first + rows` are that stack's rows `start : start + rows`.
        """
        return self._placement.pieces(device)

    def route(
        self, indices: Any, offsets: Any, *, weights: Any = None, group: Any = None
    ) -> Routed:
        """Sends a device's ids to those that hold their rows. Bad data is raised on all devices."""
        xp, schema, plan, devices = self._xp, self._schema, self._placement, self._devices(group)
        try:
            if schema.hashed:
                indices = hashed_rows(xp, devices, schema, indices, offsets, self._word)
            bags = checked_bags(
                xp, _OP, schema.widths, indices, offsets, weights, **schema.options()
            )
        except (ValueError, TypeError):
            if not devices.shapes_agree:
                report_refusal(xp, devices, xp.array(_OP, "indices", indices))
            raise
        if bags.weights is not None:
            bags = bags.with_(weights=xp.cast(bags.weights, self._sums))
        uses, is_bad, size = agreed(xp, devices, bags, schema.heights)
        places = [plan.places[table] for table in schema.features]
        slots, count = plan.slots[0], len(plan.slots[1])

        ids = xp.cast(bags.indices, "int64")
        rows = ids
        slot = uses.by_feature([place.owner * count + i for place, i in zip(places, slots)])
        if any(place.is_split for place in places):
            share = uses.by_feature([place.share for place in places])
            hops = ids // xp.where(share > 0, share, 1)
            rows, slot = ids - hops * share, slot + hops * count
        if any(place.start for place in places):
            rows = rows + uses.by_feature([place.start for place in places])
        bag = slot * size + uses.bag - uses.feature * bags.batch_size()
        bag = xp.where(uses.is_live & ~is_bad, bag, -1)
        order, sent_offsets = group_by(xp, bag, devices.size * count * size)
        if self._pair_capacity is not None and count * size > 0:
            ends = sent_offsets[:: count * size]
            is_bad = is_bad | (
                devices.max((ends[1:] - ends[:-1]).max()[None]) > self._pair_capacity
            )

        def sent(x: Tensor) -> tuple[Tensor, Tensor]:
            values, bounds = self._forth(x[:, None], order, sent_offsets, group)
            return values[:, 0], bounds

        is_narrow = max(stack.rows for stack in plan.stacks) < 2**31
        received, bounds = sent(xp.cast(rows, "int32") if is_narrow else rows)
        scales = uses.as_sums(xp.full((), 0, self._sums, ids)).weights
        own_batch = xp.full((bags.batch_size(), 0), 0, "int32", ids)
        scales = None if scales is None else sent(scales)[0]
        return Routed(received, bounds, scales, order, sent_offsets, own_batch, is_bad)

    def lookup(self, stacks: Sequence[Any], routed: Routed, *, group: Any = None) -> Any:
        """What `embedding.lookup` gives for the device's own batch, in float32 or wider."""
        local_result = lookup(
            self._xp,
            self._checked(stacks),
            routed.indices,
            routed.offsets,
            weights=routed.weights,
            dtype=self._sums,
            **self._options(),
        )
        return self._returned(local_result, routed, group)

    def update(
        self,
        optimizer: Optimizer,
        stacks: Sequence[Any],
        state: State,
        routed: Routed,
        cotangent: Any,
        *,
        learning_rate: Any = None,
        group: Any = None,
    ) -> tuple[Sequence[Any], State]:
        """`embedding.update` for all devices' batches. `state` is `optimizer.init(stacks)`."""
        xp, schema = self._xp, self._schema
        widths = [schema.widths[table] for table in schema.features]
        pools = schema.reduce != "none"
        shape = (
            (routed.own_batch.shape[0], sum(widths)) if pools else (len(routed.order), widths[0])
        )
        g = xp.cast(checked_cotangent(xp, _OP, cotangent, shape), self._sums)
        if pools:
            missing = (self._common_size(routed) - g.shape[0], g.shape[1])
            g = xp.concat([g, xp.full(missing, 0, g.dtype, g)], 0) if missing[0] else g
            g = self._swapped(self._regrouped(g, back=False), group)
        else:
            g = self._forth(g, routed.order, routed.sent_offsets, group)[0]
        # Bad data may only be raised later, so every device has to skip the step for it now.
        skip = routed.is_bad[0]
        if (has_faulted := xp.has_faulted([g])) is not None:
            skip = skip | (self._devices(group).max(xp.cast(has_faulted, "int32")) > 0)
        return update(
            xp,
            optimizer,
            self._checked(stacks),
            state,
            routed.indices,
            routed.offsets,
            g,
            weights=routed.weights,
            learning_rate=learning_rate,
            skip=skip,
            **self._options(),
        )

    @property
    def _sums(self) -> str:
        return "float64" if "float64" in self._schema.dtypes else "float32"

    def _options(self) -> dict[str, Any]:
        """The options for looking up the received ids, with each sender's slots as features."""
        features = self._placement.slots[1] * self._placement.devices
        return {"features": features, "reduce": "none" if self._schema.reduce == "none" else "sum"}

    def _devices(self, group: Any) -> Group:
        devices, count = self._xp.group(_OP, group), self._placement.devices
        if devices.size != count:
            raise ValueError(check.wrong(_OP, "group", f"have {count} devices", devices.size))
        return devices

    def _checked(self, stacks: Any) -> Any:
        shapes = [tuple(x.shape) for x in check.sequence(_OP, "stacks", stacks)]
        if shapes != (expected := [stack[:2] for stack in self.stacks]):
            raise ValueError(check.wrong(_OP, "stacks", f"have the shapes {expected}", shapes))
        return stacks

    def _common_size(self, routed: Routed) -> Size:
        return (routed.offsets.shape[0] - 1) // len(self._options()["features"])

    def _forth(
        self, x: Tensor, order: Tensor, offsets: Tensor, group: Any
    ) -> tuple[Tensor, Tensor]:
        """Sends the row of `x` for each id to the device that the id was sent to."""
        xp, devices, count = self._xp, self._devices(group), order.shape[0]
        pair_capacity, total = self._pair_capacity, None
        if devices.shapes_agree:
            pair_capacity = count if pair_capacity is None else pair_capacity
            total = devices.size * pair_capacity
        in_order = gather_rows(xp, x, Grouping(order, "ids", _OP), count)
        return jagged_all_to_all(
            xp, in_order, offsets, capacity=total, pair_capacity=pair_capacity, group=group
        )

    def _returned(self, local_result: Tensor, routed: Routed, group: Any) -> Tensor:
        """Sends the local lookup back, and assembles the result for this device's batch."""
        if self._schema.reduce != "none":
            pooled = self._regrouped(self._swapped(local_result, group), back=True)
            size = routed.own_batch.shape[0]
            return pooled if pooled.shape[0] == size else pooled[:size]
        xp, count, pair_capacity = self._xp, routed.order.shape[0], self._pair_capacity
        if self._devices(group).shapes_agree:
            sizes = {
                "capacity": count,
                "pair_capacity": count if pair_capacity is None else pair_capacity,
            }
        else:
            sizes = {"pair_capacity": pair_capacity}
        rows = jagged_all_to_all(xp, local_result, routed.offsets, group=group, **sizes)[0]
        return sum_rows(xp, rows, Grouping(routed.order[: rows.shape[0]], "ids", _OP), count)

    def _swapped(self, x: Tensor, group: Any) -> Tensor:
        """An all-to-all over the columns, in which each device gets an equal block of them."""
        xp, count = self._xp, self._placement.devices
        by_device = xp.moveaxis(x.reshape((x.shape[0], count, x.shape[1] // count)), 1, 0)
        return xp.moveaxis(self._devices(group).exchange(by_device), 0, 1).reshape(tuple(x.shape))

    def _regrouped(self, x: Tensor, back: bool) -> Tensor:
        """Reorders columns from features to slots.

        With `back` it does the transpose, which adds up the partial sums of a table that is split
        by rows.
        """
        permutes, ins, outs = self._xp.constants(Placement.column_routes, (self._placement,), x)
        plan = self._placement
        if back:
            width = sum(self._schema.widths[table] for table in self._schema.features)
        else:
            width = plan.devices * sum(plan.stacks[stack].width for stack in plan.slots[1])
        routes = {"permutes": permutes, "in_shapes": ins, "out_shapes": outs}
        return self._xp.bind(
            REGROUP, **routes, sources=[x], widths=(width,), transposed=back, op=_OP
        )[0]
