"""`sparse.Optimizer` for a Flax model, which it updates in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ops_core._ops.embedding import optimizers
from ops_jax import sparse
from ops_jax.nn._gradients import modules_in
from ops_jax.nn._layouts import FixedLayout


class Optimizer(nnx.Pytree):
    """As `nnx.Optimizer`, for the gradients of `value_and_grad(..., sparse=True)`.

    Its state is in `self.state`, so `nnx.state` and Orbax save it as usual.

    Args:
        model: Its `EmbeddingTables` and `ShardedEmbeddingTables` hold the tables.
        tables, dense, schedule: As for `sparse.Optimizer`.

    >>> model = EmbeddingTables({"item": (2, 1)}, init=nnx.initializers.ones, rngs=rngs)
    >>> optimizer = Optimizer(model, SGD(0.5))
    >>> loss = lambda tables: tables(array([1]), array([0, 1])).sum()
    >>> optimizer.update(model, value_and_grad(loss, sparse=True)(model)[1])
    >>> model.tables["item"][...].tolist()
    [[1.0], [0.5]]
    """

    def __init__(
        self,
        model: Any,
        tables: optimizers.Optimizer,
        dense: Any = None,
        *,
        schedule: Callable[[jax.Array], Any] | None = None,
    ) -> None:
        self.tables, self.dense, self.schedule = nnx.static(tables), nnx.static(dense), schedule
        optimizer, params = self._for(model)
        self.state = nnx.data(jax.tree.map(nnx.OptState, optimizer.init(params)))
        held = [x for x in modules_in(model) if x.optimizer is None]
        names = [f"{i}_{name}" for i, x in enumerate(held) for name in x._layouts]
        if names:
            marks = {name: nnx.OptState(jnp.zeros((), "int32")) for name in names}
            self.layout = nnx.data(FixedLayout(marks))

    def update(self, model: Any, gradients: sparse.Gradients, *, skip: Any = False) -> None:
        """Takes one step, or where `skip` is true changes nothing."""
        optimizer, params = self._for(model)
        params, state = optimizer.step(params, nnx.as_pure(self.state), gradients, skip=skip)
        nnx.update(model, params)
        held = jax.tree.leaves(self.state, lambda x: isinstance(x, nnx.OptState))
        for variable, x in zip(held, jax.tree.leaves(state), strict=True):
            variable.set_value(x)

    def _for(self, model: Any) -> tuple[sparse.Optimizer, Any]:
        """The optimiser, and the model's parameters as a pytree of arrays."""
        params = nnx.state(model, nnx.Param)
        tables = {id(x) for module in modules_in(model) for x in module.tables.values()}
        paths = [path for path, x in nnx.iter_graph(model) if id(x) in tables]
        if not any(x.optimizer is None for x in modules_in(model)):
            raise ValueError("Optimizer: expected a model with tables that have no optimizer")

        def where(params: Any) -> list[Any]:
            return [x for path, x in nnx.to_flat_state(params) if path in paths]

        optimizer = sparse.Optimizer(self.tables, self.dense, where=where, schedule=self.schedule)
        return optimizer, nnx.as_pure(params)
