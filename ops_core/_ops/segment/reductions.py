"""Reductions over segments."""

from __future__ import annotations

from typing import Any

from ops_core import _checks as check
from ops_core._arrays import as_matrix, with_rows_like
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Tensor
from ops_core._integers import OTHER_INTEGERS, AsSigned
from ops_core._prepared import Segments
from ops_core._primitives.segment import winners
from ops_core._primitives.segment.reduce import reduce_rows
from ops_core._segments import COUNTABLE, counted, in_mode, reducible, segmented
from ops_core._sizes import check_result

_NAMES = ("sum", "prod", "min", "max", "mean", "var", "std", "logsumexp")


def _reduced(
    xp: AnyBackend,
    op: str,
    given: Any,
    mode: Any,
    names: tuple[str, ...],
    fill: Any = None,
    correction: Any = 0,
) -> list[Tensor]:
    x, keys, segments = segmented(xp, op, reducible(*names), *given)
    check_result(xp, op, "num_segments", (segments, *x.shape[1:]), x)
    keys, dtype = in_mode(xp, op, mode, keys, segments), xp.dtype(x)
    if fill is not None:
        counts = dtype == "bool" and ("sum" in names or "prod" in names)
        fill = check.fill(xp, op, "fill_value", fill, "int32" if counts else dtype)
    correction = check.real(op, "correction", correction)
    results = reduce_rows(xp, as_matrix(x), keys, segments, ",".join(names), fill, correction)
    return list(results) if x.ndim == 2 else [with_rows_like(result, x) for result in results]


def _first_winners(xp: AnyBackend, op: str, given: Any, mode: Any, largest: bool) -> Tensor:
    x, keys, segments = segmented(xp, op, COUNTABLE, *given)
    check_result(xp, op, "num_segments", (segments, *x.shape[1:]), keys.array)
    keys = in_mode(xp, op, mode, keys, segments)
    x = AsSigned(xp, x, in_order=True).array if xp.dtype(x) in OTHER_INTEGERS else counted(xp, x)
    return with_rows_like(winners.first(xp, as_matrix(x), keys, segments, largest), x)


def segment_sum(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
) -> Array:
    """Sums the rows of each segment. An empty segment gives 0.

    Segments are given either by `segment_ids`, in any order, or by `offsets`. Rows whose id is
    outside `[0, num_segments)`, or that lie outside the offsets, are slack and count for nothing.
    `num_segments` defaults to `max(segment_ids) + 1`. The two flags are hints, which no result
    depends on. All segment ops take these arguments, and with ids, a scalar as the `data` of every
    row. Bools are counted, as int32.

    As in `jax.ops`, reductions take `mode="clip"`, which moves ids outside the range to its nearest
    end. Any other mode leaves them as slack, and `bucket_size` is ignored.

    >>> segment_sum(array([1.0, 3.0, 2.0]), array([0, 0, 2]), 3).tolist()
    [4.0, 0.0, 2.0]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _reduced(xp, "segment_sum", given, mode, ("sum",))[0]


def segment_prod(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
) -> Array:
    """Multiplies the rows of each segment. An empty one gives 1. The gradient is right at zeros.

    >>> segment_prod(array([1.0, 3.0, 2.0]), array([0, 0, 2]), 3).tolist()
    [3.0, 1.0, 2.0]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _reduced(xp, "segment_prod", given, mode, ("prod",))[0]


def segment_mean(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    fill_value: float = 0,
) -> Array:
    """Averages the rows of each segment. An empty segment gives `fill_value`.

    >>> segment_mean(array([1.0, 3.0, 2.0]), offsets=array([0, 2, 2, 3])).tolist()
    [2.0, 0.0, 2.0]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _reduced(xp, "segment_mean", given, mode, ("mean",), fill_value)[0]


def segment_min(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    fill_value: float | None = None,
) -> Array:
    """The smallest value of each segment, column by column.

    An empty segment gives `fill_value`, or with None the dtype's largest value. NaN propagates,
    and ties share the gradient evenly.

    >>> segment_min(array([1.0, 3.0, 2.0]), offsets=array([0, 2, 2, 3])).tolist()
    [1.0, inf, 2.0]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _reduced(xp, "segment_min", given, mode, ("min",), fill_value)[0]


def segment_max(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    fill_value: float | None = None,
) -> Array:
    """The largest value of each segment, column by column.

    An empty segment gives `fill_value`, or with None the dtype's smallest value. NaN propagates,
    and ties share the gradient evenly.

    >>> segment_max(array([1.0, 3.0, 2.0]), offsets=array([0, 2, 2, 3])).tolist()
    [3.0, -inf, 2.0]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _reduced(xp, "segment_max", given, mode, ("max",), fill_value)[0]


def segment_var(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    correction: float = 0,
) -> Array:
    """Each segment's sum of squared deviations, over `count - correction`.

    A segment with no more than `correction` rows gives 0.

    >>> segment_var(array([1.0, 3.0, 2.0]), array([0, 0, 2]), 3, correction=1).tolist()
    [2.0, 0.0, 0.0]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _reduced(xp, "segment_var", given, mode, ("var",), None, correction)[0]


def segment_std(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    correction: float = 0,
) -> Array:
    """The square root of `segment_var`. Where it is 0, so is its gradient.

    >>> segment_std(array([1.0, 3.0, 2.0]), array([0, 0, 2]), 3).tolist()
    [1.0, 0.0, 0.0]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _reduced(xp, "segment_std", given, mode, ("std",), None, correction)[0]


def segment_logsumexp(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
) -> Array:
    """`log(sum(exp(data)))` of each segment. One that is empty or all -inf gives -inf, gradient 0.

    >>> segment_logsumexp(array([2.0]), array([1]), 2).tolist()
    [-inf, 2.0]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _reduced(xp, "segment_logsumexp", given, mode, ("logsumexp",))[0]


def segment_reduce(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
    reduce: str | tuple[str, ...] = "sum",
    fill_value: float | None = None,
) -> Any:
    """One reduction by name, or a tuple of them from one pass over `data`.

    The names are "sum", "prod", "mean", "min", "max", "var", "std" and "logsumexp". A `fill_value`
    replaces every empty segment of every result; with None, each reduction keeps its own default.

    >>> ids = array([0, 0, 2])
    >>> both = segment_reduce(array([1.0, 3.0, 2.0]), ids, reduce=("sum", "max"), fill_value=-1)
    >>> [result.tolist() for result in both]
    [[4.0, -1.0, 2.0], [3.0, -1.0, 2.0]]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    op = "segment_reduce"
    several = isinstance(reduce, (tuple, list))
    names = tuple(
        [check.choice(op, "reduce", name, _NAMES) for name in (reduce if several else [reduce])]
    )
    if len(names) == 0:
        raise ValueError(check.wrong(op, "reduce", "name at least one reduction", "none"))
    results = _reduced(xp, op, given, mode, names, fill_value)
    return tuple(results) if several else results[0]


def segment_argmin(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
) -> Array:
    """The first row with each segment's smallest value, by column. NaN wins. Empty gives -1.

    >>> segment_argmin(array([1.0, 3.0, 2.0]), offsets=array([0, 2, 2, 3])).tolist()
    [0, -1, 2]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _first_winners(xp, "segment_argmin", given, mode, False)


def segment_argmax(
    xp: Backend[ArrayLike, Array],
    data: ArrayLike,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    *,
    offsets: ArrayLike | None = None,
) -> Array:
    """The first row with each segment's largest value, by column. NaN wins. Empty gives -1.

    >>> segment_argmax(array([1.0, 3.0, 2.0]), offsets=array([0, 2, 2, 3])).tolist()
    [1, -1, 2]
    """
    given = data, segment_ids, num_segments, indices_are_sorted, unique_indices, offsets
    return _first_winners(xp, "segment_argmax", given, mode, True)
