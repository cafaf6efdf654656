"""A table's gradient as a sum of terms, each a lookup with the cotangent of its result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ops_core._grouping import Grouping
from ops_core._ops.embedding.merging import merged
from ops_core._primitives.edges import EdgeEnds, gather_reduce
from ops_core._primitives.embedding.bags import Bags, Uses
from ops_core._primitives.embedding.squares import gradient_squares
from ops_core._primitives.shared.sparse import renumbered
from ops_torch._backend import TORCH

_OP = "a table's gradient"
# Products of three such numbers can be added 2^32 times in float32.
_LARGEST_NORM = 2.0**31
# More are summed by row, so that a gradient that is never cleared stays bounded.
MOST_LOOKUPS = 16


class Rows(NamedTuple):
    """Distinct rows of a table, and a gradient for each."""

    ids: Tensor
    values: Tensor


def _sum_by_row(
    ids: Tensor, height: int, source: Tensor, places: Tensor, weights: Tensor | None
) -> Rows:
    """Adds row `places[i]` of `source`, times its weight, to row `ids[i]`, unless that is -1."""
    numbers, used = renumbered(TORCH, Grouping(ids, "padded", _OP), height)
    count = int((used.array >= 0).sum())
    edges = EdgeEnds(Grouping(places, "ids", _OP), numbers)
    scales = None if weights is None else weights[:, None]
    return Rows(used.array[:count], gather_reduce(TORCH, source, edges, count, scales))


def _norm(x: Tensor) -> float:
    if x.ndim == 2 and x.numel() > 2**17:
        x = torch.linalg.vector_norm(x, dim=1)  # Without an axis, torch would use one thread.
    return torch.linalg.vector_norm(x).item()


class SavedLookup:
    """One lookup in tables of `shapes`, and the cotangent of its result. It never changes.

    A compiled program gives a cotangent of zeros to a result that the loss does not use, so its
    lookups `may_be_unused`.
    """

    def __init__(
        self,
        bags: Bags,
        shapes: Sequence[Sequence[int]],
        cotangent: Tensor,
        may_be_unused: bool = False,
    ) -> None:
        self.bags, self.shapes, self.cotangent = bags, shapes, cotangent
        self.may_be_unused = may_be_unused
        self.merged_count = 1  # How many lookups it consists of.
        self._merged: tuple[list[SavedLookup], SavedLookup] | None = None

    def merged_after(self, earlier: list[SavedLookup]) -> SavedLookup:
        """All as one lookup. Each of their tables asks for it, so it is kept."""
        if self._merged is None or self._merged[0] != earlier:
            uses = [(x.bags, x.cotangent) for x in (*earlier, self)]
            bags, cotangent = merged(TORCH, uses, [width for _, width in self.shapes])
            self._merged = earlier, SavedLookup(bags, self.shapes, cotangent)
            self._merged[1].merged_count = sum(x.merged_count for x in (*earlier, self))
        return self._merged[1]

    @cached_property
    def is_bounded(self) -> bool:
        """A quick test, in one pass. If it holds, all sums by row are finite."""
        arrays = [x for x in (self.cotangent, self.bags.weights) if x is not None]
        return all(_norm(x) < _LARGEST_NORM for x in arrays)

    @cached_property
    def is_used(self) -> bool:
        return not self.may_be_unused or bool(self.cotangent.any())

    @cached_property
    def norms(self) -> list[float]:
        """The 2-norm of each table's gradient. It takes one kernel, which keeps no row."""
        return gradient_squares(TORCH, self.bags, self.shapes, self.cotangent).sqrt().tolist()

    @cached_property
    def rows(self) -> dict[int, Rows]:
        """The gradient of each table that a feature reads. Those of one width take one pass."""
        bags, by_feature = self.bags, self.bags.tables()
        uses = Uses(TORCH, bags, [height for height, _ in self.shapes])
        weights = uses.as_sums(self.cotangent).weights
        widths, found = [self.shapes[table][1] for table in by_feature], {}
        for width in dict.fromkeys(widths):
            tables = sorted({table for table in by_feature if self.shapes[table][1] == width})
            starts = [0, *accumulate(self.shapes[table][0] for table in tables)]
            by_table = dict(zip(tables, starts))
            start = uses.by_feature([by_table.get(table, -1) for table in by_feature])
            ids = torch.where(uses.is_live & (start >= 0), bags.indices + start, -1)
            sums = _sum_by_row(ids, starts[-1], *self._parts(uses, widths, width), weights)
            cuts = torch.searchsorted(sums.ids, ids.new_tensor(starts)).tolist()
            for table, (begin, end) in zip(tables, pairwise(cuts)):
                found[table] = Rows(sums.ids[begin:end] - by_table[table], sums.values[begin:end])
        return found

    def _parts(self, uses: Uses, widths: list[int], width: int) -> tuple[Tensor, Tensor]:
        """The cotangent's parts of that width as rows, and the one that belongs to each id."""
        g, size = self.cotangent, self.bags.batch_size()
        if not self.bags.pools():
            return g, torch.arange(uses.count, device=g.device)
        count, number = widths.count(width), uses.feature
        if count < len(widths):
            g = torch.cat([x for x in g.split(widths, 1) if x.shape[1] == width], 1)
            number = uses.by_feature([widths[:i].count(width) for i in range(len(widths))])
        return g.reshape(size * count, width), (uses.bag - uses.feature * size) * count + number


class Term(NamedTuple):
    """`scale` times the gradient that a lookup gives one of its tables."""

    lookup: SavedLookup
    table: int
    scale: float = 1.0

    @staticmethod
    def of_rows(rows: Rows, shape: Sequence[int]) -> Term:
        offsets = rows.ids.new_tensor([0, len(rows.ids)])
        lookup = SavedLookup(Bags(rows.ids, offsets, None, "0", "none", _OP), [shape], rows.values)
        lookup.rows = {0: rows}
        return Term(lookup, 0)

    def rows(self) -> Rows:
        ids, values = self.lookup.rows[self.table]
        return Rows(ids, values if self.scale == 1 else values * self.scale)

    def is_finite(self) -> bool:
        """A NaN in slack, or in the cotangent of an empty bag, reaches no row."""
        if self.lookup.is_bounded and abs(self.scale) < _LARGEST_NORM:
            return True
        return bool(self.rows().values.isfinite().all())


def summed(terms: Sequence[Term]) -> Term:
    """Some terms of one table, as one."""
    *earlier, last = terms
    is_long = sum(term.lookup.merged_count for term in terms) > MOST_LOOKUPS
    if is_long or not all(_can_merge(term, last) for term in earlier):
        return _summed_by_row(terms)
    # The tables of merged lookups still take one call of the kernel together.
    return last._replace(lookup=last.lookup.merged_after([term.lookup for term in earlier]))


def _can_merge(term: Term, other: Term) -> bool:
    x, y = term.lookup, other.lookup
    is_alike = x is not y and x.shapes == y.shapes and x.cotangent.dtype == y.cotangent.dtype
    return is_alike and x.bags.pools() and y.bags.pools() and term[1:] == other[1:]


def _summed_by_row(terms: Sequence[Term]) -> Term:
    """The same, in no more memory than the distinct rows take."""
    shape = terms[0].lookup.shapes[terms[0].table]
    ids, values = (torch.cat(parts) for parts in zip(*[term.rows() for term in terms]))
    places = torch.arange(len(ids), device=ids.device)
    return Term.of_rows(_sum_by_row(ids, shape[0], values, places, None), shape)
