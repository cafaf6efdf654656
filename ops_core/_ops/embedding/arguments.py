"""Checks of the arguments that the embedding ops share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._ops.embedding.quantized import Quantized, checked_bits, checked_data
from ops_core._primitives.embedding.bags import Bags, joined
from ops_core._primitives.embedding.lookup import sums_in, widths_of


class Lookup(NamedTuple):
    """The checked arguments of a lookup. `dtype` is what the tables and weights promote to."""

    bags: Bags
    tables: list[Tensor]
    bits: str
    dtype: str

    def shape(self) -> tuple[Size, Size]:
        return self.bags.result_shape(widths_of(self.tables, self.bits))

    def summing_in(self, xp: AnyBackend, dtype: str) -> Lookup:
        """The same lookup with a result that also holds `dtype`, and weights cast to match."""
        common, weights = check.common_dtype("", "", [self.dtype, dtype]), self.bags.weights
        if weights is not None:
            weights = xp.cast(weights, sums_in(common))
        return Lookup(self.bags.with_(weights=weights), self.tables, self.bits, common)


def checked_lookup(
    xp: AnyBackend,
    op: str,
    tables: Any,
    indices: Any,
    offsets: Any,
    weights: Any,
    name: str = "tables[{}]",
    **options: Any,
) -> Lookup:
    if not check.sequence(op, "tables", tables):
        raise ValueError(check.wrong(op, "tables", "have at least one table", "none"))
    bits = [checked_bits(op, "bits", x.bits) if isinstance(x, Quantized) else 0 for x in tables]
    arrays = [
        checked_data(xp, op, name.format(i), x)
        if isinstance(x, Quantized)
        else check.array(xp, op, name.format(i), x, check.FLOATS, 2)
        for i, x in enumerate(tables)
    ]
    all_bits = joined(bits) if any(bits) else ""
    bags = checked_bags(xp, op, widths_of(arrays, all_bits), indices, offsets, weights, **options)
    floats = [x for x, count in zip(arrays, bits) if not count]
    floats += [] if bags.weights is None else [bags.weights]
    dtypes = ["float32"] if all_bits else []
    if floats:
        floats, dtype = check.mixable(xp, op, "tables and weights", floats)
        dtypes.append(dtype)
    if bags.weights is not None:
        bags = bags.with_(weights=floats.pop())
    arrays = [x if count else floats.pop(0) for x, count in zip(arrays, bits)]
    return Lookup(bags, arrays, all_bits, check.common_dtype(op, "tables", dtypes))


def checked_bags(
    xp: AnyBackend,
    op: str,
    widths: Sequence[Size],
    indices: Any,
    offsets: Any,
    weights: Any,
    **options: Any,
) -> Bags:
    """Checks a batch and its options, for tables of these `widths`. Weights keep their dtype."""
    return with_batch(xp, without_batch(xp, op, widths, **options), indices, offsets, weights)


def without_batch(
    xp: AnyBackend,
    op: str,
    widths: Sequence[Size],
    features: Any = None,
    reduce: Any = "sum",
    out_of_range: Any = "raise",
    feature_names: Any = None,
) -> Bags:
    """Checks the options that are the same in every step, and returns `Bags` with no arrays."""
    tables = checked_features(op, features, len(widths))
    reductions = checked_reductions(op, reduce, len(tables))
    feature_widths = [widths[table] for table in tables]
    if reductions[0] == "none" and not all(
        xp.holds(width == feature_widths[0]) for width in feature_widths
    ):
        raise ValueError(
            check.wrong(op, "tables", 'have one width, for reduce="none"', feature_widths)
        )
    names = ""
    if feature_names is not None:
        _one_for_each(op, "feature_names", feature_names, len(tables))
        names = joined([f"'{name}'".replace(",", ";") for name in feature_names])
    ignores = check.choice(op, "out_of_range", out_of_range, ("raise", "ignore")) == "ignore"
    return Bags(None, None, None, joined(tables), joined(reductions), op, names, ignores)


def with_batch(xp: AnyBackend, bags: Bags, indices: Any, offsets: Any, weights: Any) -> Bags:
    op, count = bags.op, bags.features.count(",") + 1
    ids, bounds = check.index(xp, op, "indices", indices), check.offsets(xp, op, "offsets", offsets)
    if not xp.holds((bounds.shape[0] - 1) % count == 0):
        expected = f"have F * B + 1 entries, for F = {count} features"
        raise ValueError(check.wrong(op, "offsets", expected, bounds.shape[0]))
    if weights is not None:
        weights = check.array(xp, op, "weights", weights, check.FLOATS, 1)
        check.length(xp, op, "weights", weights, ids.shape[0], "one for each of indices")
    return Bags(ids, bounds, weights, *bags.params())


def checked_features(op: str, features: Any, count: int) -> list[int]:
    if features is None:
        return list(range(count))
    given = check.sequence(op, "features", list(features) if type(features) is range else features)
    # `operator.index` makes torch.compile treat each number as a constant.
    tables = [operator.index(check.integer(op, "features", table)) for table in given]
    if not tables or not all(0 <= table < count for table in tables):
        raise ValueError(check.wrong(op, "features", f"list tables in [0, {count})", tables))
    return tables


def checked_reductions(op: str, reduce: Any, count: int) -> list[str]:
    if not isinstance(reduce, (list, tuple)):
        return [check.choice(op, "reduce", reduce, ("sum", "mean", "none"))] * count
    _one_for_each(op, "reduce", reduce, count)
    return [check.choice(op, "each of reduce", name, ("sum", "mean")) for name in reduce]


def _one_for_each(op: str, name: str, entries: Any, count: int) -> None:
    if len(check.sequence(op, name, entries)) != count:
        expected = f"have {count} entries, one for each feature"
        raise ValueError(check.wrong(op, name, expected, len(entries)))


def checked_cotangent(xp: AnyBackend, op: str, cotangent: Any, shape: Sequence[Size]) -> Tensor:
    g = check.array(xp, op, "cotangent", cotangent, check.FLOATS, 2)
    if not (xp.holds(g.shape[0] == shape[0]) and xp.holds(g.shape[1] == shape[1])):
        expected = f"have the shape of the lookup's result, {tuple(shape)}"
        raise ValueError(check.wrong(op, "cotangent", expected, tuple(g.shape)))
    return g


def float_name(op: str, name: str, dtype: Any) -> str:
    """The name of a float dtype, which may be given by name or as a dtype of either framework."""
    text = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if text not in check.FLOATS:
        raise TypeError(check.wrong(op, name, f"be {check.one_of(check.FLOATS)}", text))
    return text
