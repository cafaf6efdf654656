"""Sparse training of embedding tables, whose cost depends on the batch and not on the tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Tensor
from ops_core._declaration import Spec
from ops_core._grouping import Grouping
from ops_core._ops.embedding.arguments import checked_bags, checked_cotangent, checked_lookup
from ops_core._ops.embedding.optimizers import Optimizer, State, checked_optimizer, checked_tables
from ops_core._ops.embedding.quantized import Quantized
from ops_core._primitives.edges import EdgeEnds, gather_reduce
from ops_core._primitives.embedding.bags import Bags, Uses
from ops_core._primitives.embedding.lookup import sums_in
from ops_core._primitives.embedding.update import UPDATE
from ops_core._primitives.shared.sparse import renumbered


def update(
    xp: Backend[ArrayLike, Array],
    optimizer: Optimizer,
    tables: Sequence[ArrayLike],
    state: State,
    indices: ArrayLike,
    offsets: ArrayLike,
    cotangent: ArrayLike,
    *,
    features: Sequence[int] | None = None,
    weights: ArrayLike | None = None,
    reduce: str | Sequence[str] = "sum",
    out_of_range: str = "raise",
    feature_names: Sequence[str] | None = None,
    learning_rate: float | ArrayLike | None = None,
    skip: ArrayLike | None = None,
) -> tuple[Sequence[Array], State]:
    """Takes one step of `optimizer` in the rows that a `lookup` used.

    A row's gradient is summed over all its uses first. Rows change in place: always in torch, and
    in JAX if the tables and the state are donated. Bad data changes nothing. Half tables are
    updated in float32 with stochastic rounding, seeded by `state.step`. There is no derivative.

    Args:
        optimizer: `SGD`, `Adagrad`, `RowwiseAdagrad` or `Adam`.
        state: From `optimizer.init(tables)`, or from the last step.
        cotangent: The gradient of the loss with respect to the lookup's result, of the same shape.
        tables, indices, offsets, features, weights, reduce, out_of_range, feature_names: Those of
            the `lookup`.
        learning_rate: Replaces the optimiser's `lr`. As a 0-D array, or as a float argument of a
            compiled function, it can change without recompiling.
        skip: A 0-D bool array. If it is true, nothing changes, not even `state.step`.

    Returns:
        `(tables, state)` after the step.

    >>> tables, sgd = [array([[1.0], [2.0], [3.0]])], SGD(0.5)
    >>> batch = array([2, 0, 2]), array([0, 2, 3])
    >>> tables, state = update(sgd, tables, sgd.init(tables), *batch, array([[2.0], [4.0]]))
    >>> tables[0].tolist(), int(state.step)
    ([[0.0], [2.0], [0.0]], 1)
    """
    op = "update"
    arrays = checked_tables(xp, op, tables)
    widths = [x.shape[1] for x in arrays]
    bags = checked_bags(
        xp,
        op,
        widths,
        indices,
        offsets,
        weights,
        features=features,
        reduce=reduce,
        out_of_range=out_of_range,
        feature_names=feature_names,
    )
    g = checked_cotangent(xp, op, cotangent, bags.result_shape(widths))
    state = _checked_state(xp, op, checked_optimizer(op, optimizer), arrays, state)
    sums = "float64" if any(x.dtype.itemsize == 8 for x in arrays) else "float32"
    if bags.weights is not None:
        bags = bags.with_(weights=xp.cast(bags.weights, sums))
    rate = _checked_rate(xp, op, learning_rate, sums, g)
    g = xp.cast(g, sums)
    # If an earlier op has met bad data, the ids or the cotangent may come from the zeros that it
    # returned, so the step is skipped.
    skipped = xp.has_faulted(
        [x for x in (bags.indices, bags.offsets, bags.weights, g) if x is not None]
    )
    if skip is not None:
        skip = check.array(xp, op, "skip", skip, ("bool",), 0)
        skipped = skip if skipped is None else skipped | skip
    if skipped is not None:
        bags = bags.with_(offsets=xp.where(skipped, 0, bags.offsets))
    arrays, state = take_step(xp, optimizer, arrays, state, bags, g, rate)
    if skipped is not None:
        # A skipped step runs on empty bags, but the kernel still counts it. Undo that.
        uncounted = state.step - xp.cast(skipped, "int32")
        state = state._replace(step=xp.overwrite(state.step, uncounted))
    return tuple(arrays) if isinstance(tables, tuple) else arrays, state


def take_step(
    xp: AnyBackend,
    optimizer: Optimizer,
    tables: list[Tensor],
    state: State,
    bags: Bags,
    cotangent: Tensor,
    rate: Tensor | None,
) -> tuple[list[Tensor], State]:
    """Runs the step of `update`, on arguments that are already checked."""
    is_rowwise = optimizer._kind == "RowwiseAdagrad"
    step, *updated = xp.bind(
        UPDATE,
        **bags.arguments(),
        cotangent=cotangent,
        rate=rate,
        step=state.step,
        means=list(state.means),
        squares=[] if is_rowwise else list(state.squares),
        row_squares=list(state.squares) if is_rowwise else [],
        tables=tables,
        **optimizer._params(),
    )
    first, count = len(state.means), len(state.means) + len(state.squares)
    return updated[count:], State(step, tuple(updated[:first]), tuple(updated[first:count]))


def _checked_state(
    xp: AnyBackend, op: str, optimizer: Optimizer, tables: list[Tensor], state: Any
) -> State:
    if not isinstance(state, State):
        raise TypeError(check.wrong(op, "state", "come from optimizer.init", type(state).__name__))

    def checked(name: str, arrays: Any, specs: list[Spec]) -> tuple[Tensor, ...]:
        if len(check.sequence(op, name, arrays)) != len(specs):
            expected = f"have {len(specs)} arrays, for this optimizer and these tables"
            raise ValueError(check.wrong(op, name, expected, len(arrays)))
        found = []
        for i, (given, (shape, dtype)) in enumerate(zip(arrays, specs)):
            x = check.array(xp, op, f"{name}[{i}]", given, (dtype,), len(shape))
            if not xp.holds(x.shape[0] == shape[0]) or not xp.holds(x.shape[-1] == shape[-1]):
                raise ValueError(check.wrong(op, f"{name}[{i}]", f"have shape {shape}", x.shape))
            found.append(x)
        return tuple(found)

    means, squares = optimizer._states_of(tables)
    return State(
        check.array(xp, op, "state.step", state.step, ("int32",), 0),
        checked("state.means", state.means, means),
        checked("state.squares", state.squares, squares),
    )


def _checked_rate(xp: AnyBackend, op: str, rate: Any, dtype: str, like: Tensor) -> Tensor | None:
    if rate is None:
        return None
    if isinstance(rate := check.python_scalar(rate), float):
        # A product keeps the float an input of torch.compile's graph, so no rate recompiles.
        return xp.full((), 1, dtype, like) * rate
    if isinstance(rate, int) or not hasattr(rate, "shape"):
        return xp.full((), check.real(op, "learning_rate", rate), dtype, like)
    return xp.cast(check.array(xp, op, "learning_rate", rate, check.FLOATS, 0), dtype)


def sparse_gradient(
    xp: Backend[ArrayLike, Array],
    table: ArrayLike | Quantized,
    indices: ArrayLike,
    offsets: ArrayLike,
    cotangent: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduce: str = "sum",
) -> tuple[Array, Array]:
    """The gradient of a lookup in one table, as rows and values, for your own optimiser.

    Args:
        table: `[V, D]`. Only its shape and dtype are read.
        indices, offsets, weights, reduce: Those of the `lookup`, which has `N` indices.
        cotangent: The gradient of the loss with respect to the lookup's result, of the same shape.

    Returns:
        `rows [N]` and `values [N, D]`. `rows` has the distinct rows that were used, in order, and
        then -1. `values` has their gradients, and then zeros, in the dtype that the table, weights
        and `cotangent` promote to.

    >>> table, cotangent = array([[0.0]] * 9), array([[1.0], [10.0]])
    >>> rows, values = sparse_gradient(table, array([7, 2, 7]), array([0, 2, 3]), cotangent)
    >>> rows.tolist(), values.tolist()
    ([2, 7, -1], [[1.0], [11.0], [0.0]])
    """
    op = "sparse_gradient"
    given = checked_lookup(xp, op, [table], indices, offsets, weights, "table", reduce=reduce)
    g = checked_cotangent(xp, op, cotangent, given.shape())
    bags, (x,), _, dtype = given.summing_in(xp, given.dtype if xp.is_weak(g) else xp.dtype(g))
    g, uses = xp.cast(g, sums_in(dtype)), Uses(xp, bags, [x.shape[0]])
    ids = Grouping(xp.where(uses.bag >= 0, bags.indices, -1), "padded", f"{op}: indices")
    numbers, rows = renumbered(xp, ids, x.shape[0])
    places = uses.bag if bags.pools() else xp.arange(uses.count, uses.bag.dtype, g)
    scales = uses.as_sums(g).weights
    values = gather_reduce(
        xp,
        g,
        EdgeEnds(Grouping(places, "ids", op), numbers),
        uses.count,
        None if scales is None else scales[:, None],
        dtype=dtype,
    )
    return rows.array, values
