"""The base class of the Flax modules, whose tables are parameters or have their own optimiser."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
from flax import nnx

from ops_core._ops.embedding.optimizers import Optimizer, State, checked_optimizer
from ops_jax.nn._flax_grad import check_is_outside_flax_grad
from ops_jax.sparse._optimizer import first_state

IN_VALUE_AND_GRAD = ContextVar("IN_VALUE_AND_GRAD", default=False)


class Table(nnx.Variable[jax.Array]):
    """The rows of a table that has its own optimiser. Not an `nnx.Param`, so optax skips it."""


class TableState(nnx.Variable[jax.Array]):
    """A part of the state of a table's optimiser."""


def check_optimizer(op: str, optimizer: Any, schedule: Any) -> None:
    if optimizer is not None:
        checked_optimizer(op, optimizer)
    elif schedule is not None:
        raise ValueError(
            f"{op}: a schedule needs an optimizer. Give it to the one that trains them"
        )


class Trained(nnx.Module):
    # Our `value_and_grad` sets this on the copy of the module that it differentiates. It is a
    # static attribute, so Flax's transforms carry it into their copies and their cache keys.
    _will_step = False
    # The names of the layouts of sharded tables, for any state that follows their rows.
    _layouts: tuple[str, ...] = ()

    def __init__(
        self,
        optimizer: Optimizer | None,
        schedule: Callable[[jax.Array], Any] | None,
        names: Sequence[str],
        tables: Sequence[jax.Array],
    ) -> None:
        self.optimizer, self.schedule, self.frozen = nnx.static(optimizer), schedule, False
        self._names = tuple(names)
        kind: Any = nnx.Param if optimizer is None else Table
        self.tables = nnx.data({name: kind(x) for name, x in zip(names, tables)})
        if optimizer is not None:
            state = self._first_state(optimizer, tables)
            self.means = nnx.data({name: TableState(x) for name, x in zip(names, state.means)})
            self.squares = nnx.data({name: TableState(x) for name, x in zip(names, state.squares)})
            self.step = TableState(state.step)

    def _first_state(self, optimizer: Optimizer, tables: Sequence[jax.Array]) -> State:
        return first_state(optimizer, tables)

    def _arrays(self, variables: Any) -> tuple[jax.Array, ...]:
        return tuple(variables[name].get_value() for name in self._names if variables)

    def _set(self, variables: Any, arrays: Sequence[jax.Array]) -> None:
        for name, x in zip(self._names, arrays):
            variables[name].set_value(x)

    def _steps_itself(self) -> bool:
        return self.optimizer is not None and not self.frozen

    def _tables_to_read(self) -> tuple[jax.Array, ...]:
        is_left_out = self._steps_itself() and not self._will_step
        if is_left_out and IN_VALUE_AND_GRAD.get():
            raise ValueError(
                "value_and_grad: expected tables that have an optimizer to be part of the first "
                "argument, or their `frozen` to be set"
            )
        if is_left_out:
            check_is_outside_flax_grad(type(self).__name__)
        tables = self._arrays(self.tables)
        return jax.lax.stop_gradient(tables) if self.frozen else tables
