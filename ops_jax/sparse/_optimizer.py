"""One optimiser step for all parameters, with our optimiser for tables and optax for the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ops_core import _checks as check
from ops_core._declaration import Spec
from ops_core._ops.embedding import optimizers
from ops_core._ops.embedding.optimizers import State, checked_optimizer
from ops_core._ops.embedding.updates import update
from ops_core._primitives.embedding.bags import Bags
from ops_jax._backend import JAX
from ops_jax.sparse._gradients import Gradients, is_parameter
from ops_jax.sparse._terms import Term, without

_OP = "Optimizer"
# These optax wrappers would delay or skip the dense parameters' step, but not that of the tables.
_REMEDIES = {
    "MultiStepsState": "add up the Gradients of several batches, and step once",
    "ApplyIfFiniteState": "pass skip=~gradients.is_finite() to the step",
}


class OptimizerState(NamedTuple):
    """What an `Optimizer` keeps between steps.

    Args:
        tables: The `embedding.State` of the tables, in the order of the parameters' leaves.
        dense: optax's state for the other parameters.
    """

    tables: State
    dense: Any


def first_state(optimizer: optimizers.Optimizer, tables: Sequence[Any]) -> State:
    """`optimizer.init(tables)`, with each state array sharded like its table."""
    if all(jax.typeof(x).sharding.mesh.empty for x in tables):
        return optimizer.init(tables)
    means, squares = (
        tuple(
            jnp.zeros_like(x if len(spec.shape) == 2 else x[:, 0], spec.dtype)
            for spec, x in zip(specs, tables)
        )
        for specs in optimizer._states_of(tables)
    )
    return State(jnp.zeros((), "int32"), means, squares)


def step_tables(
    optimizer: optimizers.Optimizer,
    schedule: Callable[[jax.Array], Any] | None,
    tables: Sequence[Any],
    state: State,
    gradients: Gradients,
    skip: Any,
) -> tuple[list[Any], State]:
    """Steps `tables`, the leaves of `gradients`. A table without a gradient is unchanged."""
    rate = jnp.asarray(optimizer.lr if schedule is None else schedule(state.step), float)
    kinds = [list(tables), list(state.means), list(state.squares)]
    dense, terms = gradients._split()
    for i, gradient in dense.items():
        source = next(iter(without(gradients._terms, i.__ne__)), None)
        terms.append(_every_row(i, gradient, source))
    for term in terms:
        held = [[x[i] if x and i is not None else None for i in term.leaves] for x in kinds]
        stepped = _step(optimizer, term, held, state.step, rate, skip)
        for arrays, new in zip(kinds, stepped):
            for leaf, x in zip(term.leaves, new):
                if leaf is not None and x is not None:
                    arrays[leaf] = x
    count = state.step + jnp.logical_not(skip).astype(state.step.dtype)
    return kinds[0], State(count, tuple(kinds[1]), tuple(kinds[2]))


def _every_row(leaf: int, gradient: Any, source: Term | None) -> Term:
    """Expresses a dense gradient as a term that looks up every row, sharded like `source`."""
    place = Term(None, None, None, None, (), ()) if source is None else source

    def lookup(x: Any) -> Term:
        bags = Bags(jnp.arange(len(x)), jnp.array([0, len(x)]), None, "0", "none", _OP)
        tables = (Spec(x.shape, x.dtype),)
        return Term(*bags[:3], x, bags.params(), tables, (leaf,), place.mesh, place.axis)

    return place.on_devices(lookup, gradient)


def _step(
    optimizer: optimizers.Optimizer, term: Term, held: Any, count: Any, rate: Any, skip: Any
) -> Any:
    """Steps one term's tables. `held` has them, their means and their squares, or None for each."""

    def step(term: Term, held: Any, count: Any, rate: Any, skip: Any) -> Any:
        bags = term.bags
        tables = [jnp.zeros(*spec) if x is None else x for x, spec in zip(held[0], term.tables)]
        means, squares = (
            tuple(jnp.zeros(*spec) if x is None else x for x, spec in zip(given, specs))
            for given, specs in zip(held[1:], optimizer._states_of(tables))
        )
        stepped, state = update(
            JAX,
            optimizer,
            tables,
            State(count, means, squares),
            bags.indices,
            bags.offsets,
            term.cotangent,
            features=bags.tables(),
            weights=bags.weights,
            reduce=bags.reduce.split(",") if bags.pools() else "none",
            out_of_range="ignore" if bags.ignores else "raise",
            learning_rate=rate,
            skip=skip,
        )
        return [
            [None if old is None else x for old, x in zip(given, new)]
            for given, new in zip(held, (stepped, state.means, state.squares))
        ]

    return term.on_devices(step, term, held, shared=(count, rate, skip))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Optimizer:
    """Steps any pytree of parameters by `Gradients`, at a cost that follows the batch.

    Donate the parameters and the state to the jitted step, and no table is copied.

    Args:
        tables: The optimiser of the tables, one of `ops_jax.embedding`.
        dense: An optax transformation for all other parameters, which sees only their gradients.
            None leaves them as they are.
        where: Picks the tables out of the parameters, as in `lambda params: params["items"]`. It
            may give any pytree of them.
        schedule: Gives the tables' learning rate from the count of steps, as those of optax do.

    >>> optimizer = Optimizer(SGD(0.5), where=lambda params: params["items"])
    >>> params = {"items": jnp.ones((3, 1))}
    >>> def loss(params):
    ...     return lookup([params["items"]], array([1]), array([0, 1])).sum()
    >>> _, gradients = value_and_grad(loss)(params)
    >>> params, state = optimizer.step(params, optimizer.init(params), gradients)
    >>> params["items"].tolist()
    [[1.0], [0.5], [1.0]]
    """

    tables: optimizers.Optimizer
    dense: Any = None
    _: KW_ONLY
    where: Callable[[Any], Any]
    schedule: Callable[[jax.Array], Any] | None = None

    def __post_init__(self) -> None:
        checked_optimizer(_OP, self.tables)

    def init(self, params: Any) -> OptimizerState:
        """The state before the first step."""
        leaves, tree, tables, others = self._parts(params)
        dense = None if self.dense is None else self.dense.init(_only(tree, leaves, others))
        for node in jax.tree.leaves(dense, lambda x: type(x).__name__ in _REMEDIES):
            if remedy := _REMEDIES.get(type(node).__name__):
                raise ValueError(f"{_OP}: this `dense` would leave the tables out: {remedy}")
        return OptimizerState(first_state(self.tables, [leaves[i] for i in tables]), dense)

    def step(
        self, params: Any, state: OptimizerState, gradients: Gradients, *, skip: Any = False
    ) -> tuple[Any, OptimizerState]:
        """The parameters and the state after one step, or unchanged if `skip` is true."""
        if not isinstance(gradients, Gradients):
            expected = "come from sparse.value_and_grad"
            raise TypeError(check.wrong(_OP, "gradients", expected, type(gradients).__name__))
        leaves, tree, tables, others = self._parts(params)
        if [x and x.shape for x in gradients._types] != (
            shapes := [x.shape if is_parameter(x) else None for x in leaves]
        ):
            got = [x and x.shape for x in gradients._types]
            raise ValueError(check.wrong(_OP, "gradients", f"have the shapes {shapes}", got))
        skip, dense, new = gradients._is_void | skip, state.dense, {}
        if self.dense is not None:
            given = dict(zip(others, gradients._arrays(others)))
            updates, dense = self.dense.update(
                _only(tree, given, others), state.dense, _only(tree, leaves, others)
            )
            dense = jax.tree.map(lambda old, x: jnp.where(skip, old, x), state.dense, dense)
            for i, x in zip(others, jax.tree.leaves(updates), strict=True):
                new[i] = jnp.where(skip, leaves[i], (leaves[i] + x).astype(leaves[i].dtype))
        arrays = [leaves[i] for i in tables]
        arrays, sparse = step_tables(
            self.tables, self.schedule, arrays, state.tables, gradients._of(tables), skip
        )
        new |= zip(tables, arrays)
        params = jax.tree.unflatten(tree, [new.get(i, x) for i, x in enumerate(leaves)])
        return params, OptimizerState(sparse, dense)

    def _parts(self, params: Any) -> tuple[list[Any], Any, list[int], list[int]]:
        """The leaves, their tree, and the leaf numbers of the tables and the other parameters."""
        leaves, tree = jax.tree.flatten(params)
        numbered = [_Leaf(i) if is_parameter(x) else x for i, x in enumerate(leaves)]
        picked = jax.tree.leaves(self.where(jax.tree.unflatten(tree, numbered)))
        tables = sorted({x.number for x in picked if isinstance(x, _Leaf)})
        shapes = [leaves[i].shape for i in tables]
        if not tables or any(len(shape) != 2 for shape in shapes):
            raise ValueError(check.wrong(_OP, "where", "pick arrays with two axes", shapes))
        others = [i for i, x in enumerate(leaves) if is_parameter(x) and i not in tables]
        return leaves, tree, tables, others


@dataclass(frozen=True)
class _Leaf:
    number: int


def _only(tree: Any, leaves: Any, numbers: Sequence[int]) -> Any:
    """The pytree with None for all leaves but `numbers`. It keeps the paths for optax's masks."""
    kept = {i: leaves[i] for i in numbers}
    return jax.tree.unflatten(tree, [kept.get(i) for i in range(tree.num_leaves)])
