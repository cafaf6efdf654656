"""The classes that load the whole pickled models of release 0.2.0, and then become today's.

Such a model kept its tables and their optimiser's state as buffers, beside a dummy parameter called
`_carrier`. This module is imported only when a pickle names one of the old classes.
"""

from __future__ import annotations

from abc import ABC
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ops_torch._migrations.checkpoints import with_floats
from ops_torch._tables.sharded_rows import RowLayout, ShardedRows
from ops_torch.nn import EmbeddingTables, ShardedEmbeddingTables


class _OldModule:
    """Takes the tables and their optimiser out of a pickled module's state, and leaves the rest."""

    def __init__(self, state: dict[str, Any], *obsolete: str) -> None:
        names = state.pop("_attributes")
        held = state["_buffers"] if "step" in state["_buffers"] else state
        self.arrays = {kind: [held.pop(name) for name in names[kind]] for kind in names}
        self.numbers = {name: held.pop(name) for name in ("step", "learning_rate")}
        self.learns = state["_parameters"].pop("_carrier").requires_grad
        self.optimizer = state.pop("optimizer")
        self.fields = {name: state.pop(name, None) for name in ("_params", *obsolete)}

    def parameters(self) -> list[Parameter]:
        return [Parameter(x, self.learns) for x in self.arrays["tables"]]

    def resume(self, module: Any, today: type) -> None:
        """Gives the module its class of `today`, and its new stepper the old state."""
        module.__class__, stepper = today, module._stepper
        saved = self.numbers | {
            f"{kind}.{name}": x
            for kind in ("means", "squares")
            for name, x in zip(stepper.places, self.arrays[kind])
        }
        stepper.load(saved, "", True, [], [], [])
        stepper.follow()
        stepper.train(module.training)


class _OldTables(EmbeddingTables):
    def __setstate__(self, state: dict[str, Any]) -> None:
        old = _OldModule(state, "_schema")
        Module.__setstate__(self, state)
        self._hold(old.fields["_schema"], old.parameters(), old.optimizer)
        self.tables.train(self.training)
        old.resume(self, EmbeddingTables)


class _OldShardedTables(ShardedEmbeddingTables):
    """A rank used to keep its rows of all tables of one width and dtype in one array."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        old = _OldModule(state, "sharding", "_group", "_rank")
        sharding, rank = old.fields["sharding"], old.fields["_rank"]
        pieces = {piece.table: piece for piece in sharding.pieces(rank)}
        layouts = RowLayout.of_tables(sharding._placement, old.fields["_group"], rank, 1)

        def rows_of(number: int, stacks: list[Tensor]) -> Tensor:
            stack, _, _, start, _ = sharding._placement.places[number]
            piece = pieces.get(sharding._schema.names[number])
            rows = stacks[stack][start : start + (0 if piece is None else piece.rows)]
            return ShardedRows(rows.clone(), layouts[number])

        for kind, stacks in old.arrays.items():
            old.arrays[kind] = stacks and [rows_of(i, stacks) for i in range(len(layouts))]
        Module.__setstate__(self, state)
        self._hold_shards(sharding._schema, old.parameters(), old.optimizer)
        self.tables.train(self.training)
        old.resume(self, ShardedEmbeddingTables)


class _OldCollection(ABC, Module):
    """`accelerate` used to replace a TorchRec collection. It is loaded as TorchRec's own.

    Python changes the class of an object only to one with the same bases.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        import torchrec

        from ops_torch.compat.torchrec import accelerate

        obsolete = "_schema _configs _names _keys _widths _is_weighted _need_indices"
        old, meta = _OldModule(state, *obsolete.split()), torch.device("meta")
        configs, is_weighted = old.fields["_configs"], old.fields["_is_weighted"]
        if is_weighted is not None:
            stock = torchrec.EmbeddingBagCollection(configs, is_weighted, meta)
            holders = stock.embedding_bags
        else:
            stock = torchrec.EmbeddingCollection(configs, meta, old.fields["_need_indices"])
            holders = stock.embeddings
        for name, table in zip(old.fields["_schema"].names, old.parameters()):
            holders[name].weight, stock._device = table, table.device
        stock.train(state["training"])
        self.__class__ = type(stock)
        vars(self).update(vars(stock) | state | {"_modules": stock._modules | state["_modules"]})
        old.resume(accelerate(self, old.optimizer), type(stock))


class _OldHandle:
    """What `as_optimizer()` used to return. It is loaded as what that returns today."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        scheduled = state["_owner"].as_optimizer()
        (group,) = state["param_groups"]
        scheduled.param_groups[0].update(
            with_floats({key: x for key, x in group.items() if key != "params"})
        )
        self.__class__, self.__dict__ = type(scheduled), vars(scheduled)
