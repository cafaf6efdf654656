"""Edge messages and scores with a leaky ReLU inside, computed without storing a row per edge."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ops_core import _checks as check
from ops_core._arrays import as_matrix, with_rows_like
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Size, Tensor
from ops_core._grouping import Grouping
from ops_core._ops.shared.axis import product
from ops_core._prepared import Edges, check_table, checked_ends, kept_weights, weights_by_edge
from ops_core._primitives.matmul import matmul
from ops_core._primitives.rectified import CONTRACT_RECTIFIED, FACTORS
from ops_core._primitives.segment.reduce import gather_rows

# The fused kernel projects one edge's row at a time, and does so again for each gradient. With more
# columns than this, one matrix product beforehand is several times as fast.
_MAX_FUSED_COLUMNS = 32


def gather_relu_sum(
    xp: Backend[ArrayLike, Array],
    a: ArrayLike,
    edges: Edges,
    b: ArrayLike | None = None,
    *,
    edge_rows: ArrayLike | None = None,
    projection: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    negative_slope: float = 0.0,
) -> Array:
    """Sums `weights * leaky_relu(a[source] + b[target] + edge_rows @ projection)` by target.

    This is GINE's message. No row is built for each edge, forward or backward, unless a
    `projection` is from more than 32 columns.

    Args:
        a: `[V, ...]`, a row of floats for each source.
        edges: `N` edges to `S` targets, from `prepare_edges`.
        b: `[S, ...]`, a row like those of `a` for each target.
        edge_rows: `[N, ...]`, such a row for each edge. With a `projection`, it is `[N, K]`.
        projection: `[K, ...]`, with rows like those of `a`.
        weights: `[N]`, or `[N, H]` for an `a` of shape `[V, H, ...]`. Leave them out if the `edges`
            hold weights.
        negative_slope: The slope below 0, and at exactly 0. The default gives a plain ReLU.

    Returns:
        `[S, ...]`.

    >>> edges = prepare_edges(array([0, 1]), array([0, 0]), 2, 1)
    >>> a, edge_rows = array([[1.0, 2.0], [3.0, 4.0]]), array([[0.5, -9.0], [-9.0, 0.5]])
    >>> gather_relu_sum(a, edges, edge_rows=edge_rows).tolist()
    [[1.5, 4.5]]
    """
    op = "gather_relu_sum"
    x = check.rows(xp, op, "a", a, check.FLOATS)
    arguments, arrays = _checked(xp, op, x, edges, b, edge_rows, projection, negative_slope)
    heads = 1
    if (kept := kept_weights(op, edges, weights)) is not None:
        weights = weights_by_edge(xp, op, kept, arguments["source"], arguments["target"])
    if weights is not None:
        scales = check.rows(xp, op, "weights", weights, check.FLOATS)
        heads = x.shape[1] if min(scales.ndim, x.ndim) > 1 else 1
        shape = (arguments["source"].array.shape[0], heads)[: min(scales.ndim, x.ndim, 2)]
        arrays["weights"] = as_matrix(check.shaped_floats(xp, op, "weights", scales, shape))
    return with_rows_like(_contracted(xp, op, "scales", heads, arguments, arrays), x)


def gather_relu_dot(
    xp: Backend[ArrayLike, Array],
    a: ArrayLike,
    edges: Edges,
    b: ArrayLike | None,
    vector: ArrayLike,
    *,
    edge_rows: ArrayLike | None = None,
    projection: ArrayLike | None = None,
    negative_slope: float = 0.0,
) -> Array:
    """`sum(vector * leaky_relu(a[source] + b[target] + edge_rows @ projection), -1)` for each edge.

    This is GATv2's score.

    Args:
        a: `[V, ..., D]`, a row for each source.
        vector: Shaped like one row of `a`, or with such a row for each target.
        edges, b, edge_rows, projection, negative_slope: As for `gather_relu_sum`. Weights that the
            edges keep are for sums, and are no factor here.

    Returns:
        `[N, ...]`. Padding gives 0.

    >>> edges = prepare_edges(array([0, 1]), array([0, 0]), 2, 1)
    >>> a, b = array([[1.0, 2.0], [3.0, 8.0]]), array([[0.0, -4.0]])
    >>> gather_relu_dot(a, edges, b, array([1.0, 10.0]), negative_slope=0.5).tolist()
    [-9.0, 43.0]
    """
    op = "gather_relu_dot"
    x = check.array(xp, op, "a", a, check.FLOATS)
    if x.ndim < 2:
        raise ValueError(check.wrong(op, "a", "have at least two axes", f"shape {tuple(x.shape)}"))
    arguments, arrays = _checked(xp, op, x, edges, b, edge_rows, projection, negative_slope)
    if check.array(xp, op, "vector", vector).ndim == x.ndim:
        vectors = check.shaped_floats(
            xp, op, "vector", vector, (arguments["segments"], *x.shape[1:])
        )
        arrays["scales"] = as_matrix(vectors)
    else:
        row = check.shaped_floats(xp, op, "vector", vector, x.shape[1:])
        arrays["scales"] = row.reshape((1, product(x.shape[1:])))
    dots = _contracted(xp, op, "weights", product(x.shape[1:-1]), arguments, arrays)
    return dots.reshape((dots.shape[0], *x.shape[1:-1]))


def _checked(
    xp: AnyBackend, op: str, a: Tensor, edges: Any, b: Any, rows: Any, projection: Any, slope: Any
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Checks the shared arguments, and returns the kernel's non-float and float ones."""
    source, target = checked_ends(xp, op, edges)
    check_table(xp, op, "a", a.shape[0], source)
    targets, row, arrays = target.prepared_segments(), a.shape[1:], {"a": a}
    if b is not None:
        arrays["b"] = check.shaped_floats(xp, op, "b", b, (targets, *row))
    if projection is not None:
        if rows is None:
            raise ValueError(check.wrong(op, "edge_rows", "come with projection", "None"))
        depth = check.rows(xp, op, "projection", projection).shape[0]
        arrays["projection"] = check.shaped_floats(xp, op, "projection", projection, (depth, *row))
        row = (depth,)
    if rows is not None:
        arrays["rows"] = check.shaped_floats(
            xp, op, "edge_rows", rows, (source.array.shape[0], *row)
        )
    slope = check.real(op, "negative_slope", slope)
    arguments = {"source": source, "target": target, "segments": targets, "slope": slope}
    return arguments, {name: as_matrix(x) for name, x in arrays.items()}


def _projected(
    xp: AnyBackend, op: str, ends: Sequence[Grouping], rows: Tensor, projection: Tensor
) -> Tensor:
    """Computes `rows @ projection`.

    Rows of padding edges are zeroed first, because a NaN there would reach the gradient of the
    projection.
    """
    count = rows.shape[0]
    live = xp.arange(count, "int64", rows)
    for end in ends:
        live = xp.where((end.array >= 0) & (end.array < end.prepared_segments()), live, -1)
    cleared = gather_rows(xp, rows, Grouping(live, "ids", op), count)
    return matmul(xp, cleared, xp.arange(2, "int64", rows) * count, projection[None], op)


def _contracted(
    xp: AnyBackend,
    op: str,
    free: str,
    heads: Size,
    arguments: dict[str, Any],
    arrays: dict[str, Tensor],
) -> Tensor:
    operands, dtype = check.mixable(xp, op, "all arrays", list(arrays.values()))
    arrays, sums = dict(zip(arrays, operands)), "float64" if dtype == "float64" else "float32"
    depth = arrays["rows"].shape[1] if "projection" in arrays else 0
    if xp.is_static(depth) and depth > _MAX_FUSED_COLUMNS:
        projection, ends = arrays.pop("projection"), (arguments["source"], arguments["target"])
        arrays["rows"] = _projected(xp, op, ends, xp.cast(arrays["rows"], sums), projection)
    (out,) = xp.bind(
        CONTRACT_RECTIFIED,
        **arguments,
        **arrays,
        heads=heads,
        free=FACTORS.index(free),
        own_term=True,
        dtype=sums,
    )
    return xp.cast(out, dtype)
