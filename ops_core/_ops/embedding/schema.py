"""Named tables and features, as the modules of both frameworks hold them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ops_core import _checks as check
from ops_core._backend import AnyBackend
from ops_core._ops.embedding.arguments import checked_reductions, float_name
from ops_core._sizes import check_bytes


def by_name(op: str, name: str, value: Any, names: Any, default: Any) -> list[Any]:
    """An option's value for each of `names`. A mapping may leave some at the `default`."""
    if not isinstance(value, Mapping):
        return [value] * len(names)
    if unknown := [key for key in value if key not in names]:
        raise ValueError(check.wrong(op, name, f"have keys among {list(names)}", unknown))
    return [value.get(key, default) for key in names]


def check_table(xp: AnyBackend, op: str, name: str, shape: tuple[int, int], dtype: str) -> None:
    """Refuses a table of floats that is too large to allocate."""
    check_bytes(xp, op, name, shape, int(dtype.rpartition("float")[2]) // 8)


def check_hashed(op: str, name: str, rows: Any) -> int:
    if not 0 < (count := check.integer(op, name, rows)) < 2**31:
        raise ValueError(
            check.wrong(op, name, "have from 1 to 2**31 - 1 rows, to be hashed", count)
        )
    return count


@dataclass(frozen=True)
class Schema:
    """Pickles of release 0.2.0 name this class, so it has to stay in this module."""

    op: str
    names: tuple[str, ...]
    shapes: tuple[tuple[int, int], ...]
    dtypes: tuple[str, ...]
    feature_names: tuple[str, ...]
    features: tuple[int, ...]
    reduce: str | tuple[str, ...]
    out_of_range: str
    # For each feature, the rows of its table if that is hashed, and otherwise 0. Empty if none is.
    hashed: tuple[int, ...] = ()

    @classmethod
    def of(
        cls,
        xp: AnyBackend,
        op: str,
        tables: Any,
        features: Any,
        reduce: Any,
        dtype: Any,
        out_of_range: Any,
        is_sharded: bool = False,
        hashed: Any = False,
    ) -> Schema:
        """Checks a module's arguments. If it `is_sharded`, the caller checks each shard's size."""
        if not isinstance(tables, Mapping) or not tables:
            raise TypeError(check.wrong(op, "tables", "map names to (rows, width)", repr(tables)))
        names, shapes = tuple(tables), []
        for name, shape in tables.items():
            label = f"tables[{name!r}]"
            if not isinstance(name, str) or len(check.sequence(op, label, shape)) != 2:
                raise TypeError(check.wrong(op, label, "be (rows, width), by a str", shape))
            shapes.append(
                (check.size(xp, op, label, shape[0]), check.size(xp, op, label, shape[1]))
            )
        features = dict(zip(names, names)) if features is None else features
        if not isinstance(features, Mapping) or not features:
            raise TypeError(check.wrong(op, "features", "map names to tables", repr(features)))
        numbers = [names.index(check.choice(op, "features", x, names)) for x in features.values()]
        if isinstance(reduce, Mapping):
            reduce = tuple(by_name(op, "reduce", reduce, features, "sum"))
        checked_reductions(op, reduce, len(numbers))
        if reduce == "none" and len(widths := {shapes[table][1] for table in numbers}) > 1:
            raise ValueError(check.wrong(op, "tables", 'have one width, for reduce="none"', widths))
        dtypes = [float_name(op, "dtype", x) for x in by_name(op, "dtype", dtype, names, "float32")]
        if not is_sharded:
            for name, shape, kind in zip(names, shapes, dtypes):
                check_table(xp, op, f"tables[{name!r}]", shape, kind)
        flags = [check.flag(op, "hashed", x) for x in by_name(op, "hashed", hashed, names, False)]
        heights = [
            flags[i] and check_hashed(op, f"tables[{names[i]!r}]", shapes[i][0]) for i in numbers
        ]
        return cls(
            op,
            names,
            tuple(shapes),
            tuple(dtypes),
            tuple(features),
            tuple(numbers),
            reduce if isinstance(reduce, str) else tuple(reduce),
            check.choice(op, "out_of_range", out_of_range, ("raise", "ignore")),
            tuple(map(int, heights)) if any(heights) else (),
        )

    @property
    def widths(self) -> list[int]:
        return [width for _, width in self.shapes]

    @property
    def heights(self) -> list[int]:
        return [rows for rows, _ in self.shapes]

    def width_of(self, feature: int) -> int:
        return self.shapes[self.features[feature]][1]

    def reduce_of(self, feature: int) -> str:
        return self.reduce if isinstance(self.reduce, str) else self.reduce[feature]

    def options(self) -> dict[str, Any]:
        """The keyword arguments to pass to `lookup` and `update`."""
        return {
            "features": self.features,
            "reduce": self.reduce,
            "out_of_range": self.out_of_range,
            "feature_names": self.feature_names,
        }

    def batch_options(self) -> dict[str, Any]:
        """The keyword arguments to pass to `batch`."""
        hashed = {name: rows for name, rows in zip(self.feature_names, self.hashed) if rows}
        return {"features": self.feature_names, "hashed": hashed}

    def bound(self, table: int) -> float:
        """The bound `b` of a table's default initialisation, which is uniform in `[-b, b]`."""
        return max(self.shapes[table][0], 1) ** -0.5

    def __str__(self) -> str:
        pairs = zip(self.names, self.shapes)
        return ", ".join(f"{name}: {rows} x {width}" for name, (rows, width) in pairs)
