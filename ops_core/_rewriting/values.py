"""Arrays with a row for each of N edges, as formulas that have not been evaluated."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ops_core._backend import Tensor

Shape = tuple[int, ...]
# `x @ matrix`, at the precision that the program asked for.
Dot = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Ids:
    """N ids, all in `[0, size)`. A front end makes one object for equal ids."""

    array: Tensor
    size: int

    @property
    def count(self) -> int:
        return self.array.shape[0]


class Gather(NamedTuple):
    """`table[ids]`."""

    ids: Ids
    table: Tensor


class Projection(NamedTuple):
    """`basis @ matrix + bias`, of shapes `[N, ..., K]`, `[K, D]` and `[1, D]`."""

    basis: Tensor
    matrix: Tensor
    bias: Tensor | None
    dot: Dot

    def columns(self, span: slice) -> Projection:
        if self.matrix.shape[1] == 1:
            return self
        bias = None if self.bias is None else self.bias[:, span]
        return self._replace(matrix=self.matrix[:, span], bias=bias)


@dataclass(frozen=True)
class Term:
    """The product of gathers, arrays and at most one projection.

    Each factor has the rank of `shape`, and broadcasts to it. An array whose first axis has extent
    1 is a *constant*: the same row for every edge.
    """

    shape: Shape
    gathers: tuple[Gather, ...] = ()
    arrays: tuple[Tensor, ...] = ()
    projection: Projection | None = None
    # Whether the program itself rounds each element, as it does those of a product.
    is_rounded: bool = False

    @property
    def factor_count(self) -> int:
        return len(self.gathers) + len(self.arrays) + bool(self.projection)

    @property
    def is_gather(self) -> bool:
        return len(self.gathers) == self.factor_count == 1

    @property
    def is_constant(self) -> bool:
        return len(self.arrays) == self.factor_count == 1 and self.arrays[0].shape[0] == 1

    @property
    def has_wide_arrays(self) -> bool:
        """Whether an array has a number for each edge and column."""
        return any(x.shape[0] > 1 and x.shape[-1] > 1 for x in self.arrays)

    @property
    def varying_row(self) -> Shape:
        """The shape of a row, with extent 1 on the axes along which no factor varies."""
        shapes = [x.shape for x in (*self.arrays, *(table for _, table in self.gathers))]
        if self.projection:
            shapes.append((*self.projection.basis.shape[:-1], self.projection.matrix.shape[1]))
        return tuple(map(max, zip(*shapes)))[1:]

    def mapped(self, shape: Shape, change: Callable[[Tensor], Tensor]) -> Term:
        """Applies `change` to each factor. It must keep the last axis of a projection's basis."""
        projection = self.projection
        return Term(
            shape,
            tuple(Gather(ids, change(table)) for ids, table in self.gathers),
            tuple(map(change, self.arrays)),
            projection and projection._replace(basis=change(projection.basis)),
            self.is_rounded,
        )

    def sliced(self, axis: int, start: int, stop: int) -> Term:
        if stop - start == self.shape[axis]:
            return self
        shape, span = with_extent(self.shape, axis, stop - start), slice(start, stop)

        def cut(x: Tensor) -> Tensor:
            return x if x.shape[axis] == 1 else x[(slice(None),) * axis + (span,)]

        if not self.projection or axis < len(shape) - 1:
            return self.mapped(shape, cut)
        rest = replace(self, projection=None).mapped(shape, cut)
        return replace(rest, projection=self.projection.columns(span))


# A sum of terms of one shape.
Sum = tuple[Term, ...]


@dataclass(frozen=True)
class Rows:
    """Sums, concatenated along the last axis."""

    parts: tuple[Sum, ...]

    @staticmethod
    def of(*terms: Term) -> Rows:
        return Rows((terms,))

    @staticmethod
    def of_array(x: Tensor) -> Rows:
        return Rows.of(Term(tuple(x.shape), arrays=(x,)))

    @property
    def shape(self) -> Shape:
        return (*self.parts[0][0].shape[:-1], self.bounds[-1])

    @property
    def bounds(self) -> list[int]:
        """The column at which each part starts, and then the end."""
        return [0, *itertools.accumulate(part[0].shape[-1] for part in self.parts)]

    @property
    def terms(self) -> list[Term]:
        return [term for part in self.parts for term in part]

    @property
    def only(self) -> Term | None:
        """The term, if there is just one."""
        return self.terms[0] if len(self.terms) == 1 else None

    @property
    def has_gathers(self) -> bool:
        return any(term.gathers for term in self.terms)

    @property
    def is_free(self) -> bool:
        """Whether it only selects and joins, so that using it twice repeats no arithmetic."""
        is_plain = all(x.factor_count == 1 and not x.projection for x in self.terms)
        return is_plain and len(self.terms) == len(self.parts)

    def spans(self) -> Iterator[tuple[Sum, int, int]]:
        return zip(self.parts, self.bounds, self.bounds[1:])

    def mapped(self, change: Callable[[Term], Term]) -> Rows:
        return Rows(tuple(tuple(map(change, part)) for part in self.parts))

    def columns(self, start: int, stop: int) -> Rows:
        last = len(self.shape) - 1
        return Rows(
            tuple(
                tuple(x.sliced(last, max(start, low) - low, min(stop, high) - low) for x in part)
                for part, low, high in self.spans()
                if low < stop and start < high
            )
        )

    def broadcast_to(self, shape: Shape) -> Rows:
        if len(self.parts) == 1:
            return self.mapped(lambda term: replace(term, shape=shape))
        return self.mapped(lambda term: replace(term, shape=(*shape[:-1], term.shape[-1])))


class Value:
    """An array of the program, which is built only if something needs its elements."""

    def __init__(
        self, shape: Shape, dtype: str, build: Callable[[], Tensor], formula: Rows | None = None
    ) -> None:
        self.shape, self.dtype, self.formula, self._build = shape, dtype, formula, build

    @functools.cached_property
    def array(self) -> Tensor:
        return self._build()

    @property
    def rows(self) -> Rows:
        return self.formula or Rows.of_array(self.array)

    @property
    def has_gathers(self) -> bool:
        return self.formula is not None and self.formula.has_gathers

    @property
    def is_precise(self) -> bool:
        """Whether its arithmetic may be regrouped. A half type would round too coarsely."""
        return self.dtype in ("float32", "float64")


def aligned(a: Rows, b: Rows) -> list[tuple[Sum, Sum]]:
    """Cuts two values of one shape at the same columns."""
    spans = itertools.pairwise(sorted({*a.bounds, *b.bounds}))
    return [(a.columns(*span).parts[0], b.columns(*span).parts[0]) for span in spans]


def with_extent(shape: Sequence[int], axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def width(shape: Sequence[int]) -> int:
    """The number of elements in a row."""
    return math.prod(shape[1:])
