"""Sparse-dense products over edges (SpMM and SDDMM), which never store the gathered rows."""

from __future__ import annotations

from typing import Any

from ops_core import _checks as check
from ops_core._arrays import as_matrix, with_rows_like
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Tensor
from ops_core._grouping import Grouping
from ops_core._ops import filters
from ops_core._ops.shared.axis import (
    as_tables,
    product,
    shared,
    stays_unmerged,
    unmerged,
    with_axes_like,
)
from ops_core._prepared import (
    Edges,
    Segments,
    check_left_out,
    check_table,
    checked_ends,
    checked_ids,
    id_count,
    kept_weights,
    weights_by_edge,
)
from ops_core._primitives import edges as kernels
from ops_core._primitives.edges import EdgeEnds
from ops_core._primitives.segment.reduce import COMPLEX_PARTS
from ops_core._segments import checked_segments
from ops_core._sizes import check_result

_OUT_OF_RANGE = ("raise", "ignore")


def gather_reduce(
    xp: Backend[ArrayLike, Array],
    table: ArrayLike,
    indices: ArrayLike | Segments | Edges,
    segment_ids: ArrayLike | Segments | None = None,
    num_segments: int | None = None,
    *,
    offsets: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    projection: ArrayLike | None = None,
    reduce: str = "sum",
    fill_value: float | None = 0,
    out_of_range: str = "raise",
) -> Array:
    """Reduces `weights * table[indices]` by segment, without building it forward or backward.

    This is an embedding bag, a round of message passing, or the combining of experts.

    Args:
        table: `[V, ...]`. A complex one can be summed or averaged, without weights.
        indices: `[N]`, rows of `table`. An index of -1 is padding, and counts as no row. Or
            prepared `Edges`, which give the segments too.
        segment_ids, num_segments, offsets: The segments of the `N` indices, as for `segment_sum`.
        weights: `[N]`, or `[N, H]` for a `[V, H, ...]` table. Or of the table's rank, to broadcast
            against the gathered rows: `[N, 1, D]`, `[N, H, 1]` or `[N, H, D]` for a `[V, H, D]`
            table. Leave them out if the `Edges` hold weights.
        projection: `[K, ...]`, for a sum or mean of floats. The weights are then
            `weights @ projection`, which is never built, in any derivative. This is a continuous
            filter, as in SchNet. With a `[K, D]` one, `weights` are `[N, K]` for a `[V, D]` table,
            and `[N, 1, K]` or `[N, H, K]` for a `[V, H, D]` table.
        reduce: "sum", "mean", "min" or "max". A mean divides by the count, not by the weights.
        fill_value: What an empty segment gives. With None, that is the reduction's identity.
        out_of_range: With "raise", any other index outside `[0, V)` is bad data, unless its row is
            slack. With "ignore" it is padding.

    Returns:
        `[S, ...]`, a row like those of `table` for each segment.

    >>> table, indices = array([[1.0, 2.0], [10.0, 20.0]]), array([0, 1, -1, 1])
    >>> gather_reduce(table, indices, offsets=array([0, 2, 4]), reduce="mean").tolist()
    [[5.5, 11.0], [10.0, 20.0]]
    >>> basis, projection = array([[1.0], [2.0], [3.0], [4.0]]), array([[1.0, -1.0]])
    >>> ids = array([0, 0, 1, 1])
    >>> gather_reduce(table, indices, ids, 2, weights=basis, projection=projection).tolist()
    [[21.0, -42.0], [40.0, -80.0]]
    """
    op, sorted_weights = "gather_reduce", None
    if isinstance(indices, Edges):
        check_left_out(op, "edges have targets", segment_ids=segment_ids, offsets=offsets)
        check.choice(op, "out_of_range", out_of_range, _OUT_OF_RANGE)
        source, target = checked_ends(xp, op, indices)
        sorted_weights = kept_weights(op, indices, weights)
        if sorted_weights is not None and projection is not None:
            weights, sorted_weights = weights_by_edge(xp, op, sorted_weights, source, target), None
    else:
        source = checked_indices(xp, indices, out_of_range)
    x, scales, projection, fill = checked_gather(
        xp, table, source, weights, projection, reduce, fill_value, sorted_weights
    )
    count = source.array.shape[0]
    if isinstance(indices, Edges):
        segments = id_count(xp, op, "num_segments", num_segments, target)
    else:
        target, segments = checked_segments(
            xp, op, count, "indices", segment_ids, num_segments, offsets
        )
    check_table(xp, op, "table", x.shape[0], source)
    check_result(xp, op, "num_segments", (segments, *x.shape[1:]), x)
    if sorted_weights is None and filters.is_filter(xp, x, scales, projection, reduce):
        ends = EdgeEnds(source, target)
        out = filters.filtered_sum(xp, x, ends, segments, scales, projection, reduce, fill)
        return with_rows_like(out, x)
    # A table may stay unmerged only if its heads are its second axis.
    has_full_rank = scales is not None and scales.ndim > 2
    rows = as_matrix(xp.indexed(x)) if has_full_rank else as_tables(xp, x, count)
    ends = EdgeEnds(shared(source, rows), shared(target, rows))
    heads = None if scales is None else kernels.weights_for(xp, x, filters.by_head(xp, scales, x))
    if heads is not None and rows.ndim > 2:  # The heads have become a batch axis.
        heads = heads.mT.reshape((heads.shape[1], *[1] * (rows.ndim - 3), heads.shape[0], 1))
    sorted_copy = 0 if sorted_weights is None else 1
    out = kernels.gather_reduce(
        xp, rows, ends, segments, heads, reduce, fill, sorted_copy=sorted_copy
    )
    if scales is not None and has_full_rank:
        out = xp.cast(out, kernels.promoted(x.dtype, scales.dtype))
    return with_axes_like(xp, out, x)


def checked_indices(xp: AnyBackend, indices: Any, out_of_range: Any) -> Grouping:
    op = "gather_reduce"
    ignores = check.choice(op, "out_of_range", out_of_range, _OUT_OF_RANGE) == "ignore"
    return checked_ids(xp, op, "indices", indices, "ids" if ignores else "padded")


def checked_gather(
    xp: AnyBackend,
    table: Any,
    source: Grouping,
    weights: Any,
    projection: Any,
    reduce: Any,
    fill_value: Any,
    sorted_weights: Any = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, float | None]:
    """Checks the table, weights, projection and fill value, and returns them.

    The `sorted_weights` of prepared edges take the place of `weights`.
    """
    op, weights = "gather_reduce", weights if sorted_weights is None else sorted_weights
    check.choice(op, "reduce", reduce, ("sum", "mean", "min", "max"))
    if projection is not None:
        if weights is None:
            raise ValueError(check.wrong(op, "weights", "come with projection", "None"))
        if reduce not in ("sum", "mean"):
            raise ValueError(check.wrong(op, "reduce", "be a sum or mean, with projection", reduce))
    dtypes = check.FLOATS if reduce == "mean" or projection is not None else check.NUMBERS
    only_adds = weights is None and reduce in ("sum", "mean")
    x = check.rows(xp, op, "table", table, (*dtypes, *COMPLEX_PARTS) if only_adds else dtypes)
    scales = None
    if weights is not None:
        scales = check.rows(xp, op, "weights", weights, dtypes)
        if sorted_weights is None:
            count = source.array.shape[0]
            check.length(xp, op, "weights", scales, count, "one for each of indices")
        if projection is None:
            filters.check_weights_shape(xp, "weights", scales.shape, x)
            x, scales = check.mixable(xp, op, "table and weights", [x, scales])[0]
        else:
            projection = _checked_projection(xp, projection, scales, x)
            x, scales, projection = check.mixable(xp, op, "all arrays", [x, scales, projection])[0]
    fill = None if fill_value is None else check.fill(xp, op, "fill_value", fill_value, xp.dtype(x))
    return x, scales, projection, fill


def _checked_projection(xp: AnyBackend, value: Any, weights: Tensor, table: Tensor) -> Tensor:
    op = "gather_reduce"
    projection = check.array(xp, op, "projection", value, check.FLOATS)
    for name, x in (("weights", weights), ("projection", projection)):
        if x.ndim < 2:
            got = f"shape {tuple(x.shape)}"
            raise ValueError(check.wrong(op, name, "have at least two axes, to be multiplied", got))
    check.length(xp, op, "projection", projection, weights.shape[-1], "one for each weight")
    shape = (*weights.shape[:-1], *projection.shape[1:])
    filters.check_weights_shape(xp, "weights @ projection", shape, table)
    return projection


def gather_dot(
    xp: Backend[ArrayLike, Array],
    a: ArrayLike,
    a_indices: ArrayLike | Segments | Edges,
    b: ArrayLike,
    b_indices: ArrayLike | Segments | None = None,
    *,
    weights: ArrayLike | None = None,
) -> Array:
    """`sum(a[a_indices] * b[b_indices], -1)`, without building either, forward or backward.

    Args:
        a: `[V, ..., D]`, of floats.
        a_indices: `[N]`, rows of `a`. Or prepared `Edges`, with `b_indices` left out: then `a` has
            their sources' rows, and `b` their targets'. Weights that they keep are for sums, and
            are no factor here.
        b: `[W, ..., D]`, with rows shaped like those of `a`.
        b_indices: `[N]`, rows of `b`.
        weights: `[N, ..., D]`, a third factor, shaped like the gathered rows. Its axes after the
            first may have extent 1, and then broadcast.

    Returns:
        `[N, ...]`. A pair in which either index is -1 is padding, and gives 0.

    >>> a, b = array([[1.0, 2.0], [3.0, 4.0]]), array([[10.0, 1.0]])
    >>> gather_dot(a, array([1, 0, -1]), b, array([0, 0, 0])).tolist()
    [34.0, 12.0, 0.0]
    """
    op = "gather_dot"
    left, right = (
        check.array(xp, op, "a", a, check.FLOATS),
        check.array(xp, op, "b", b, check.FLOATS),
    )
    if left.ndim < 2:
        raise ValueError(
            check.wrong(op, "a", "have at least two axes", f"shape {tuple(left.shape)}")
        )
    if right.ndim != left.ndim or not all(
        xp.holds(m == n) for m, n in zip(left.shape[1:], right.shape[1:])
    ):
        expected = f"have rows of shape {tuple(left.shape[1:])}, as a"
        raise ValueError(check.wrong(op, "b", expected, f"shape {tuple(right.shape)}"))
    if isinstance(a_indices, Edges):
        check_left_out(op, "edges have targets", b_indices=b_indices)
        source, target = checked_ends(xp, op, a_indices)
    else:
        source = checked_ids(xp, op, "a_indices", a_indices, "padded")
        target = checked_ids(xp, op, "b_indices", b_indices, "padded")
    check_table(xp, op, "a", left.shape[0], source)
    check_table(xp, op, "b", right.shape[0], target)
    count = source.array.shape[0]
    check.length(xp, op, "b_indices", target.array, count, "one for each of a_indices")
    left, right = check.mixable(xp, op, "a and b", [left, right])[0]
    if weights is not None:
        scales = check.rows(xp, op, "weights", weights, check.FLOATS)
        check.length(xp, op, "weights", scales, count, "one for each of a_indices")
        if not filters.broadcasts(xp, scales.shape[1:], left.shape[1:]):
            expected = f"have rows that broadcast to shape {tuple(left.shape[1:])}, in its rank"
            raise ValueError(check.wrong(op, "weights", expected, f"shape {tuple(scales.shape)}"))
        (left, right, scales), dtype = check.mixable(xp, op, "all arrays", [left, right, scales])
        dots = filters.filtered_dot(xp, left, right, EdgeEnds(source, target), scales, dtype)
    elif stays_unmerged(xp, left, count) or stays_unmerged(xp, right, count):
        tables = unmerged(left), unmerged(right)
        ends = EdgeEnds(shared(source, left), shared(target, left))
        dots = with_axes_like(xp, kernels.gather_dot(xp, *tables, ends, 1), left)
    else:
        tables = as_matrix(xp.indexed(left)), as_matrix(xp.indexed(right))
        heads = product(left.shape[1:-1])
        dots = kernels.gather_dot(xp, *tables, EdgeEnds(source, target), heads)
    return dots.reshape((count, *left.shape[1:-1]))


def gather_add(
    xp: Backend[ArrayLike, Array],
    a: ArrayLike,
    edges: Edges,
    b: ArrayLike | None = None,
    *,
    edge_rows: ArrayLike | None = None,
) -> Array:
    """`a[source] + b[target] + edge_rows` for each edge, in one pass.

    This is the first layer of an edge network, as in GraphCast and MeshGraphNet, once its matrix
    has been split into a part for each of the three.

    Args:
        a: `[V, ...]`, a row of floats for each source.
        edges: `N` edges to `S` targets, from `prepare_edges`. Weights that they keep are no factor.
        b: `[S, ...]`, a row like those of `a` for each target.
        edge_rows: `[N, ...]`, such a row for each edge.

    Returns:
        `[N, ...]`. Padding gives 0.

    >>> edges = prepare_edges(array([1, 0, -1]), array([0, 0, 0]), 2, 1)
    >>> a, b = array([1.0, 2.0]), array([10.0])
    >>> gather_add(a, edges, b, edge_rows=array([100.0, 200.0, 300.0])).tolist()
    [112.0, 211.0, 0.0]
    """
    op = "gather_add"
    x = check.rows(xp, op, "a", a, check.FLOATS)
    ends = EdgeEnds(*checked_ends(xp, op, edges))
    check_table(xp, op, "a", x.shape[0], ends.source)
    arrays = {"a": x}
    counts = {"b": ends.target.prepared_segments(), "edge_rows": ends.source.array.shape[0]}
    for name, value in (("b", b), ("edge_rows", edge_rows)):
        if value is not None:
            arrays[name] = check.shaped_floats(xp, op, name, value, (counts[name], *x.shape[1:]))
    mixed = check.mixable(xp, op, "all arrays", list(arrays.values()))[0]
    matrices = {name: as_matrix(y) for name, y in zip(arrays, mixed)}
    out = kernels.gather_add(xp, ends, matrices["a"], matrices.get("b"), matrices.get("edge_rows"))
    return with_rows_like(out, x)
