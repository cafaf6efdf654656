"""`Jagged`: values and offsets as one object. Each front end adds how its arrays are made."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Generic, Self

import numpy as np

from ops_core import _checks as check
from ops_core import _host
from ops_core._backend import AnyBackend, Array
from ops_core._grouping import Grouping
from ops_core._primitives.segment.reduce import gather_rows

_WHOLE = 2**62  # As a slice's length.


def capacity_for(rows: int) -> int:
    """A capacity for so many rows, from a short list, so that `jit` meets only a few shapes.

    Args:
        rows: The number of rows to hold.

    Returns:
        An int that is at least `rows`, and less than 25% above it. There are four for each
        doubling.

    >>> [capacity_for(rows) for rows in (1000, 1024, 1025, 1200)]
    [1024, 1024, 1280, 1280]
    """
    rows = operator.index(rows)
    if rows < 0:
        raise ValueError(check.wrong("capacity_for", "rows", "be at least 0", rows))
    step = 1 << max(rows.bit_length() - 3, 0)
    return -(-rows // step) * step


def _require_jagged(op: str, name: str, value: Any) -> None:
    if not isinstance(value, JaggedBase):
        raise TypeError(check.wrong(op, name, "be a Jagged", type(value).__name__))


def _where_live(xp: AnyBackend, live: Any, x: Any, fill: int) -> Any:
    if live is None:
        return x
    return xp.where(live[(..., *[None] * (x.ndim - 1))], x, xp.full((), fill, x.dtype, x))


def _arithmetic(function: Callable[..., Any], swaps: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: JaggedBase[Any], other: Any) -> Any:
        own, others, offsets = self._aligned(other)
        live = self._live_rows(offsets)
        # Slack must not make NaN, which would reach the gradient of whatever all rows share.
        own = _where_live(self._xp, live, own, 1)
        if isinstance(other, JaggedBase):
            others = _where_live(self._xp, live, others, 1)
        values = function(others, own) if swaps else function(own, others)
        return type(self)(_where_live(self._xp, live, values, 0), offsets)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class JaggedBase(Generic[Array]):
    values: Any
    offsets: Any

    _ops: ClassVar[Any]
    _xp: ClassVar[AnyBackend]
    _array_type: ClassVar[type]

    @staticmethod
    def _from_host(array: _host.NDArray, dtype: Any = None) -> Any:
        """It shares the memory if it can."""
        raise NotImplementedError

    @classmethod
    def _beside(cls, array: _host.NDArray, like: Any) -> Any:
        return cls._from_host(array)

    @staticmethod
    def _to_host(array: Any) -> _host.NDArray:
        raise NotImplementedError

    @staticmethod
    def _is_readable(array: Any) -> bool:
        raise NotImplementedError

    @staticmethod
    def _is_on_cpu(array: Any) -> bool:
        """Of one that is readable."""
        raise NotImplementedError

    @classmethod
    def from_lists(
        cls, lists: Iterable[Any], dtype: Any = None, *, capacity: int | None = None
    ) -> Self:
        """From a list of lists or of arrays. Python's floats give float32.

        `capacity` adds slack rows of zeros.
        """
        lists = list(lists)
        offsets, slack = _host.offsets_of(lists, capacity)
        if lists and all(isinstance(own, cls._array_type) for own in lists):
            xp, first = cls._xp, next((own for own in lists if len(own)), lists[0])
            zeros = xp.full((slack, *first.shape[1:]), 0, first.dtype, first)
            rows = xp.concat([*(own for own in lists if len(own)), zeros], 0)
            return cls(rows if dtype is None else xp.cast(rows, dtype), cls._beside(offsets, rows))
        values = _host.joined(lists, slack)
        is_python = not any(hasattr(own, "dtype") for own in lists)
        if dtype is None and is_python and values.dtype == np.float64:
            values = values.astype(np.float32)
        made = cls._from_host(values, dtype)
        is_whole = cls._xp.dtype(made) in check.INTEGERS and dtype is not None
        if is_whole and not np.array_equal(cls._to_host(made), values):
            raise ValueError(check.wrong("from_lists", "lists", f"fit {dtype}", "other numbers"))
        return cls(made, cls._from_host(offsets))

    @classmethod
    def from_lengths(cls, values: Any, lengths: Any) -> Self:
        """From values that lie end to end, and the number of rows in each segment."""
        offsets = cls._ops.lengths_to_offsets(lengths)
        return cls(check.rows(cls._xp, "from_lengths", "values", values), offsets)

    @classmethod
    def from_padded(
        cls, padded: Any, lengths: Any, *, capacity: int | None = None, align: str = "left"
    ) -> Self:
        """From `[S, max_length, ...]` and `[S]` lengths, as `padded_to_jagged` takes them."""
        offsets = cls._ops.lengths_to_offsets(lengths)
        if cls._is_readable(lengths) and cls._is_on_cpu(lengths) and len(padded.shape) > 1:
            longest, room = cls._to_host(lengths).max(initial=0), padded.shape[1]
            if longest > room:
                raise ValueError(
                    check.wrong("from_padded", "lengths", f"be at most {room}", longest)
                )
        return cls(
            cls._ops.padded_to_jagged(padded, offsets, capacity=capacity, align=align), offsets
        )

    @classmethod
    def from_arrow(cls, lists: Any) -> Self:
        """From an Arrow array or column of lists, without nulls.

        It shares the values' memory, unless there are several chunks or they are bools. Do not
        write to it. Lists of a fixed size inside become trailing axes.
        """
        return cls(*map(cls._from_host, _host.from_arrow(lists)))

    @property
    def lengths(self) -> Array:
        """The number of rows in each segment."""
        return self.offsets[..., 1:] - self.offsets[..., :-1]

    @property
    def capacity(self) -> int:
        """The number of rows of `values`, slack included."""
        return self.values.shape[0]

    @property
    def num_segments(self) -> int:
        """As `len`, but it may be a symbolic size."""
        return self.offsets.shape[-1] - 1

    def __len__(self) -> int:
        return self.num_segments

    def __getitem__(self, segment: int) -> Array:
        number = range(len(self))[operator.index(segment)]
        begin, end = _host.bounds(self._to_host(self.offsets[number : number + 2]), self.capacity)
        return self.values[begin:end]

    def __iter__(self) -> Iterator[Array]:
        bounds = _host.bounds(self._to_host(self.offsets), self.capacity)
        return (self.values[begin:end] for begin, end in pairwise(bounds))

    def __bool__(self) -> bool:
        raise TypeError("a Jagged is neither true nor false: use len(), or look at its values")

    def __repr__(self) -> str:
        if self._is_readable(self.values) and self._is_readable(self.offsets):
            rows = _host.shown(self._to_host(self.values), self._to_host(self.offsets))
            if rows is not None:
                return (
                    f"Jagged({rows}, dtype={self._xp.dtype(self.values)}, capacity={self.capacity})"
                )
        return f"Jagged(values={self.values!r}, offsets={self.offsets!r})"

    def to_lists(self) -> list[list[Any]]:
        """A Python list for each segment."""
        rows = self.values.tolist()
        bounds = _host.bounds(self._to_host(self.offsets), len(rows))
        return [rows[begin:end] for begin, end in pairwise(bounds)]

    def to_padded(self, max_length: int | None = None, **options: Any) -> Array:
        """As `jagged_to_padded`."""
        return self._ops.jagged_to_padded(self.values, self.offsets, max_length, **options)

    def to_arrow(self) -> Any:
        """A `ListArray`, or for int64 offsets a `LargeListArray`. It shares CPU memory."""
        return _host.to_arrow(self._to_host(self.values), self._to_host(self.offsets))

    def with_capacity(self, capacity: int) -> Self:
        """The same segments in so many rows. Too few are bad data."""
        return self.slice(0, _WHOLE, capacity=capacity)

    def map(self, function: Callable[[Array], Array]) -> Self:
        """`function` of all values at once, slack included. It has to keep their number of rows."""
        values = check.rows(self._xp, "map", "the result", function(self.values))
        check.length(self._xp, "map", "the result", values, self.capacity, "one for each row")
        return type(self)(values, self.offsets)

    def _by_segment(self, op: Callable[..., Any], options: dict[str, Any]) -> Any:
        return op(self.values, offsets=self.offsets, **options)

    def _by_row(self, op: Callable[..., Any], options: dict[str, Any]) -> Self:
        return type(self)(self._by_segment(op, options), self.offsets)

    def sum(self, **options: Any) -> Array:
        """As `segment_sum`."""
        return self._by_segment(self._ops.segment_sum, options)

    def prod(self, **options: Any) -> Array:
        """As `segment_prod`."""
        return self._by_segment(self._ops.segment_prod, options)

    def mean(self, **options: Any) -> Array:
        """As `segment_mean`."""
        return self._by_segment(self._ops.segment_mean, options)

    def min(self, **options: Any) -> Array:
        """As `segment_min`."""
        return self._by_segment(self._ops.segment_min, options)

    def max(self, **options: Any) -> Array:
        """As `segment_max`."""
        return self._by_segment(self._ops.segment_max, options)

    def var(self, **options: Any) -> Array:
        """As `segment_var`."""
        return self._by_segment(self._ops.segment_var, options)

    def std(self, **options: Any) -> Array:
        """As `segment_std`."""
        return self._by_segment(self._ops.segment_std, options)

    def logsumexp(self, **options: Any) -> Array:
        """As `segment_logsumexp`."""
        return self._by_segment(self._ops.segment_logsumexp, options)

    def median(self, **options: Any) -> Array:
        """As `segment_median`."""
        return self._by_segment(self._ops.segment_median, options)

    def argmin(self, **options: Any) -> Array:
        """As `segment_argmin`."""
        return self._by_segment(self._ops.segment_argmin, options)

    def argmax(self, **options: Any) -> Array:
        """As `segment_argmax`."""
        return self._by_segment(self._ops.segment_argmax, options)

    def reduce(self, reduce: str | tuple[str, ...], **options: Any) -> Any:
        """As `segment_reduce`."""
        return self._by_segment(self._ops.segment_reduce, {"reduce": reduce, **options})

    def quantile(self, q: float, **options: Any) -> Array:
        """As `segment_quantile`."""
        return self._by_segment(self._ops.segment_quantile, {"q": q, **options})

    def topk(self, k: int, **options: Any) -> tuple[Array, Array]:
        """As `segment_topk`."""
        return self._by_segment(self._ops.segment_topk, {"k": k, **options})

    def softmax(self, **options: Any) -> Self:
        """As `segment_softmax`."""
        return self._by_row(self._ops.segment_softmax, options)

    def log_softmax(self, **options: Any) -> Self:
        """As `segment_log_softmax`."""
        return self._by_row(self._ops.segment_log_softmax, options)

    def cumsum(self, **options: Any) -> Self:
        """As `segment_cumsum`."""
        return self._by_row(self._ops.segment_cumsum, options)

    def rank(self, **options: Any) -> Self:
        """As `segment_rank`."""
        return self._by_row(self._ops.segment_rank, options)

    def argsort(self, **options: Any) -> Self:
        """As `segment_argsort`: for each segment, its row numbers in the order of their values."""
        rows = self._by_segment(self._ops.segment_argsort, options)
        return type(self)(rows, self.offsets - self.offsets[:1])

    def sort(self, **options: Any) -> Self:
        """Each segment of 1-D values in order. It takes `descending`."""
        order = self.argsort(**options)
        values = self._ops.index_select(self.values, 0, order.values, fill_value=0)
        return type(self)(values, order.offsets)

    def unique(self, **options: Any) -> Self:
        """As `jagged_unique`, without the inverse."""
        return type(self)(*self._ops.jagged_unique(self.values, self.offsets, **options)[:2])

    def segment_ids(self) -> Array:
        """Each row's segment, and -1 for slack."""
        return self._ops.offsets_to_segment_ids(self.offsets, self.capacity)

    def positions(self) -> Array:
        """Each row's place in its segment, and -1 for slack."""
        return self._ops.offsets_to_positions(self.offsets, self.capacity)

    def broadcast(self, table: Any) -> Self:
        """Gives each row its segment's row of `table`, as in `x - x.broadcast(x.mean())`."""
        rows = self._ops.segment_broadcast(table, offsets=self.offsets, capacity=self.capacity)
        return type(self)(rows, self.offsets)

    def select(self, indices: Any, **options: Any) -> Self:
        """As `jagged_select`."""
        return type(self)(*self._ops.jagged_select(self.values, self.offsets, indices, **options))

    def slice(self, start: Any, length: Any, **options: Any) -> Self:
        """As `jagged_slice`."""
        pair = self._ops.jagged_slice(self.values, self.offsets, start, length, **options)
        return type(self)(*pair)

    def mask(self, mask: Any, **options: Any) -> Self:
        """As `jagged_mask`. `mask` may be a `Jagged`, as in `x.mask(x > 0)`."""
        keeps, offsets = self._rows_of(mask)
        return type(self)(*self._ops.jagged_mask(self.values, offsets, keeps, **options))

    def concat(self, *others: Self) -> Self:
        """As `jagged_concat`: each segment, followed by the same segment of the others."""
        for other in others:
            _require_jagged("concat", "others", other)
        parts = [self, *others]
        pair = self._ops.jagged_concat([x.values for x in parts], [x.offsets for x in parts])
        return type(self)(*pair)

    def split(self, left_lengths: Any, **options: Any) -> tuple[Self, Self]:
        """As `jagged_split`."""
        heads, tails = self._ops.jagged_split(self.values, self.offsets, left_lengths, **options)
        return type(self)(*heads), type(self)(*tails)

    def matmul(self, weights: Any, **options: Any) -> Self:
        """As `jagged_matmul`."""
        rows = self._ops.jagged_matmul(self.values, self.offsets, weights, **options)
        return type(self)(rows, self.offsets)

    def outer(self, other: Any) -> Array:
        """As `jagged_outer`."""
        return self._ops.jagged_outer(self.values, *self._rows_of(other))

    def attention(self, keys: Self, values: Self, **options: Any) -> Any:
        """As `jagged_attention`, with these rows as the queries. `keys` is a `Jagged` too."""
        _require_jagged("attention", "keys", keys)
        rows, kv_offsets = keys._rows_of(values)
        heard = self._ops.jagged_attention(
            self.values, keys.values, rows, self.offsets, kv_offsets=kv_offsets, **options
        )
        if isinstance(heard, tuple):
            return type(self)(heard[0], self.offsets), type(self)(heard[1], self.offsets)
        return type(self)(heard, self.offsets)

    def _rows_of(self, other: Any) -> tuple[Any, Any]:
        """The values of `other`, if it is a `Jagged`, and offsets that are checked for both."""
        if not isinstance(other, JaggedBase):
            return other, self.offsets
        xp, own, theirs = self._xp, self.offsets, other.offsets
        problem = "Jagged: the two have different offsets"
        if not xp.holds(own.shape[0] == theirs.shape[0]):
            raise ValueError(f"{problem}, for {len(self)} and {len(other)} segments")
        if own is not theirs and self._is_readable(own) and self._is_readable(theirs):
            if not np.array_equal(self._to_host(own), self._to_host(theirs)):
                raise ValueError(problem)
        elif own is not theirs:
            # Only 0 is an index into one row. Results depend on this, so no compiler drops it.
            difference = Grouping(
                own - xp.cast(theirs, own.dtype), "strict", f"{problem}: their difference"
            )
            own = (
                own
                + gather_rows(xp, xp.full((1, 1), 0, own.dtype, own), difference, own.shape[0])[
                    :, 0
                ]
            )
        if not xp.holds(self.capacity == other.capacity):
            raise ValueError(
                f"Jagged: the two have the capacities {self.capacity} and {other.capacity}. "
                "Use with_capacity"
            )
        return other.values, own

    def _live_rows(self, offsets: Any) -> Any:
        """Which rows are no slack, or None if it is quick to see that all are."""
        if self._is_readable(offsets) and self._is_on_cpu(offsets):
            first, last = self._to_host(offsets)[[0, -1]].tolist()
            if first == 0 and self._xp.is_static(self.capacity) and last == self.capacity:
                return None
        rows = self._xp.arange(self.capacity, "int64", offsets)
        return (rows >= offsets[:1]) & (rows < offsets[-1:])

    def _aligned(self, other: Any) -> tuple[Any, Any, Any]:
        """Both operands of an arithmetic operator, and the result's offsets."""
        own, (others, offsets) = self.values, self._rows_of(other)
        if isinstance(other, JaggedBase):
            rank = max(own.ndim, others.ndim)
            own, others = [x[(..., *[None] * (rank - x.ndim))] for x in (own, others)]
        elif (
            not isinstance(other, (int, float, complex))
            and getattr(other, "ndim", own.ndim) >= own.ndim
        ):
            raise TypeError(
                "Jagged: the other operand has to be a scalar, a Jagged, or an array with fewer "
                "axes than the values. For one with a row for each segment, use broadcast"
            )
        return own, others, offsets

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __and__, __or__ = _arithmetic(operator.and_), _arithmetic(operator.or_)
    __lt__, __le__ = _arithmetic(operator.lt), _arithmetic(operator.le)
    __gt__, __ge__ = _arithmetic(operator.gt), _arithmetic(operator.ge)
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __hash__ = object.__hash__
    __array_ufunc__ = None  # NumPy's scalars then leave arithmetic to us.

    def __neg__(self) -> Self:
        return self.map(operator.neg)  # type: ignore[arg-type]

    def __abs__(self) -> Self:
        return self.map(abs)  # type: ignore[arg-type]

    def __invert__(self) -> Self:
        return self.map(operator.invert)  # type: ignore[arg-type]
