"""Decides on which device, and where in its arrays, each row of a sharded table lies.

A device keeps its rows of all tables of one width and dtype in one array, called a *stack*. Each
feature that reads those tables has a *slot* in the device's lookup. Stacks and slots are padded to
the same sizes everywhere, so that all devices can run the same program.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ops_core import _checks as check
from ops_core._ops.embedding.schema import Schema, by_name

# Left to "auto", a device may hold this share of bytes above an even one, or else this many.
_UNEVEN_SHARE, _UNEVEN_BYTES = 1 / 4, 2**25


class Piece(NamedTuple):
    """A shard: rows `first:first + rows` of a table, stored from row `start` of a stack."""

    table: str
    first: int
    rows: int
    stack: int
    start: int


class Place(NamedTuple):
    """Locates a table. Its row `r` is on device `owner + r // share`, at `start + r % share`."""

    stack: int
    owner: int
    share: int
    start: int
    is_split: bool


class Stack(NamedTuple):
    rows: int
    width: int
    dtype: str


def _by_size(sizes: dict[int, int], columns: list[int], loads: list[float]) -> dict[int, int]:
    """The device for each table that stays whole, given the bytes that each device has already.

    A whole table sends the fewest rows, so only as many of the largest are split as it takes to
    even out the bytes. Among the devices with room, a table goes to the one that has the fewest
    columns to look up, since a step waits for the busiest.
    """
    devices, largest = range(len(loads)), sorted(sizes, key=lambda table: -sizes[table])
    even = (sum(loads) + sum(sizes.values())) / len(loads)
    limit = even + max(even * _UNEVEN_SHARE, _UNEVEN_BYTES)
    for count in range(len(largest)):
        share = sum(sizes[table] for table in largest[:count]) / len(loads)
        held, work, owners = [x + share for x in loads], [0] * len(loads), {}
        for table in largest[count:]:
            if not (room := [d for d in devices if held[d] + sizes[table] <= limit]):
                break
            owner = owners[table] = min(room, key=lambda d: (work[d], held[d]))
            held[owner] += sizes[table]
            work[owner] += columns[table]
        else:
            return owners
    return {}


@dataclass(frozen=True)
class Placement:
    schema: Schema
    devices: int
    owners: tuple[int | None, ...]  # None for a table that is split by rows.

    @staticmethod
    def of(schema: Schema, devices: Any, placement: Any) -> Placement:
        op = schema.op
        if (devices := check.integer(op, "devices", devices)) < 1:
            raise ValueError(check.wrong(op, "devices", "be at least 1", devices))
        given = by_name(op, "placement", placement, schema.names, "rows")
        sizes = [
            rows * width * (2 if "16" in dtype else np.dtype(dtype).itemsize)
            for (rows, width), dtype in zip(schema.shapes, schema.dtypes)
        ]
        owners: list[int | None] = [None] * len(given)
        loads = [0] * devices
        # Tables with a given device are placed first. The rest follow from largest to smallest,
        # each on the device with the fewest bytes so far.
        for table in sorted(range(len(given)), key=lambda t: (given[t] == "tables", -sizes[t])):
            if (owner := given[table]) in ("rows", "auto"):
                continue
            if owner == "tables":
                owner = loads.index(min(loads))
            elif type(owner) is not int or not 0 <= owner < devices:
                expected = f"be 'auto', 'rows', 'tables' or a device in [0, {devices})"
                raise ValueError(check.wrong(op, "placement", expected, repr(owner)))
            owners[table] = owner
            loads[owner] += sizes[table]
        split = sum(size for size, x in zip(sizes, given) if x == "rows")
        chosen = {table: sizes[table] for table, x in enumerate(given) if x == "auto"}
        columns = [schema.features.count(t) * width for t, width in enumerate(schema.widths)]
        for table, owner in _by_size(chosen, columns, [x + split / devices for x in loads]).items():
            owners[table] = owner
        return Placement(schema, devices, tuple(owners))

    def devices_of(self, table: int) -> range:
        owner = self.owners[table]
        return range(self.devices) if owner is None else range(owner, owner + 1)

    def _packed(self, tables: Any, sizes: Any) -> tuple[list[int], list[int]]:
        """Packs items of `sizes` into the stacks of their `tables`.

        It returns each item's start, and each stack's total size.

        Items of tables that are split by rows come first, so that they have the same start on every
        device.
        """
        ends, starts = np.zeros((len(self._kinds), self.devices), int), [0] * len(tables)
        for i in sorted(range(len(tables)), key=lambda i: self.owners[tables[i]] is not None):
            where = self._stack_of(tables[i]), self.devices_of(tables[i])
            starts[i] = int(ends[where].max())
            ends[where] += sizes[i]
        return starts, ends.max(1).tolist()

    @cached_property
    def _kinds(self) -> list[tuple[int, str]]:
        return list(dict.fromkeys(zip(self.schema.widths, self.schema.dtypes)))

    def _stack_of(self, table: int) -> int:
        return self._kinds.index((self.schema.shapes[table][1], self.schema.dtypes[table]))

    @cached_property
    def _rows(self) -> tuple[list[Place], list[Stack]]:
        tables = range(len(self.owners))
        shares = [-(-self.schema.shapes[t][0] // len(self.devices_of(t))) for t in tables]
        starts, totals = self._packed(tables, shares)
        places = [
            Place(self._stack_of(t), owner or 0, shares[t], starts[t], owner is None)
            for t, owner in enumerate(self.owners)
        ]
        return places, [Stack(rows, *kind) for rows, kind in zip(totals, self._kinds)]

    @property
    def places(self) -> list[Place]:
        return self._rows[0]

    @property
    def stacks(self) -> list[Stack]:
        return self._rows[1]

    @cached_property
    def slots(self) -> tuple[list[int], list[int]]:
        """Each feature's slot, and each slot's stack."""
        features = self.schema.features
        starts, counts = self._packed(features, [1] * len(features))
        slots = [start + sum(counts[: self._stack_of(t)]) for start, t in zip(starts, features)]
        return slots, [stack for stack, count in enumerate(counts) for _ in range(count)]

    def pieces(self, device: int) -> list[Piece]:
        found = []
        for table, (stack, owner, share, start, _) in enumerate(self.places):
            if device in self.devices_of(table):
                height = self.schema.shapes[table][0]
                first = min((device - owner) * share, height)
                rows = min(share, height - first)
                found.append(Piece(self.schema.names[table], first, rows, stack, start))
        return found

    def column_routes(self) -> list[Any]:
        """The routes for `regroup`, from columns by feature to columns by device and slot."""
        slots, stacks = self.slots
        columns = np.cumsum([0, *(self.stacks[stack].width for stack in stacks)]).tolist()
        rows, first = [], 0
        for slot, table in zip(slots, self.schema.features):
            width = self.schema.shapes[table][1]
            for device in self.devices_of(table):
                rows.append([0, 0, first, device * columns[-1] + columns[slot], width, 0])
            first += width
        return [(rows, (len(rows), 6)), ([first], (1,)), ([self.devices * columns[-1]], (1,))]
