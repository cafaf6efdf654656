"""Steps a collection's tables in backward, and marks them so that TorchRec's tools know."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch.distributed.optim  # noqa: F401  `DistributedDataParallel` counts on it if it sees marks.
import torchrec
from torch import Tensor

from ops_core._ops.embedding.optimizers import Optimizer
from ops_torch import _private
from ops_torch._tables.stepper import Stepper

# `DistributedModelParallel` turns these into FBGEMM's fused optimisers, which have our formulas.
_FUSED = {
    "SGD": torchrec.optim.SGD,
    "Adagrad": torchrec.optim.Adagrad,
    "RowwiseAdagrad": torchrec.optim.RowWiseAdagrad,
    "Adam": torchrec.optim.Adam,
}
_MARKS = ("_in_backward_optimizers", "_optimizer_classes", "_optimizer_kwargs")


def _places(layers: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
    return {name: (layer._parameters, "weight") for name, layer in layers.items()}


class CollectionStepper(Stepper):
    __module__ = "ops_torch.compat.torchrec"
    __jit_unused_properties__: ClassVar[list[str]] = ["learning_rate"]
    __jit_ignored_attributes__: ClassVar[list[str]] = ["optimizer", "group", "places", "state"]
    _is_for_shards = False

    def __init__(self, collection: Any, optimizer: Optimizer, layers: Mapping[str, Any]) -> None:
        self._collection: Callable[[], Any] = weakref.ref(collection)
        op, places = type(collection).__name__, _places(layers)
        super().__init__(op, optimizer, places, is_sharded=self._is_for_shards, copyable=True)
        self.train(collection.training)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_collection": self._collection()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A stepper outlives its collection in a graph that was traced from that.
        collection = state["_collection"]
        reference = type(None) if collection is None else weakref.ref(collection)
        super().__setstate__(state | {"_collection": reference})

    def _adopt(self, tables: list[Tensor]) -> None:
        super()._adopt(tables)
        self._mark_tables()
        if (collection := self._collection()) is not None:
            # The collection's class is TorchRec's, so these cannot be properties.
            vars(collection).update(
                as_optimizer=self.as_optimizer,
                optimizer=self.optimizer,
                learning_rate=self.learning_rate,
                step=self.step,
                __jit_ignored_attributes__=["optimizer"],
            )

    def before_lookup(self, layers: Mapping[str, Any]) -> None:
        if _private.is_data_parallel(least_ranks=1) and any(
            _MARKS[0] in vars(x) for x in self._tables
        ):
            # With marked tables, DDP would not even average the other parameters' gradients.
            reason = "DistributedDataParallel cannot take them"
            self._refuse(reason, "Shard them with accelerate's placement=, or make")
        self.follow_layers(layers)

    def follow_layers(self, layers: Mapping[str, Any]) -> None:
        """Follows tables that were replaced without a call of any hook."""
        for (held, key), layer, table in zip(self.places.values(), layers.values(), self._tables):
            # `DistributedModelParallel` replaces unsharded meta tables directly in the dict.
            if held is not layer._parameters or (table.is_meta and not held[key].is_meta):
                check_layers(self.op, layers)
                self.places.clear()
                self.places.update(_places(layers))
                self.follow()
                return

    def refuse_torchscript(self) -> None:
        self._refuse("TorchScript would not train them", "Call eval() first, or make")

    def __prepare_scriptable__(self) -> Self:
        if self.training and any(x.requires_grad for x in self._tables):
            self.refuse_torchscript()
        return self

    def _save_to_state_dict(self, *_: Any) -> None:
        """Refreshes the marks, which TorchRec's sharding reads just after it calls `state_dict`."""
        self._mark_tables()

    def _mark_tables(self) -> None:
        """Sets the attributes that `apply_optimizer_in_backward` would, which TorchRec reads."""
        kind, settings = self._fused()
        for table in self._tables:
            theirs, classes, options = (vars(table).pop(name, []) for name in _MARKS)
            if theirs:
                # That function appends to all three lists, and sharding takes only one optimiser.
                count = len(theirs)
                vars(table).update(zip(_MARKS, (theirs, classes[-count:], options[-count:])))
            elif table.requires_grad:
                vars(table).update(zip(_MARKS, ([], [kind], [dict(settings)])))

    def _fused(self) -> tuple[Any, dict[str, float]]:
        """TorchRec's optimiser and its settings, or a text that TorchRec will quote as an error."""
        group, name = dict(self.group), self.optimizer._kind
        if group["weight_decay"]:
            return f"jagged-ops' {name} with a weight_decay", {}
        if self.squares and not self.step.is_meta and self.step > 0:
            return f"jagged-ops' {name} with the state of earlier steps", {}
        settings = {key: group[key] for key in ("lr", "eps") if key in group}
        return _FUSED[name], settings | dict(zip(("beta1", "beta2"), group.get("betas", ())))


def check_layers(op: str, layers: Mapping[str, Any]) -> None:
    for name, layer in layers.items():
        if "weight" not in layer._parameters:
            raise ValueError(f"{op}: to step in backward, table {name!r} has to be a parameter")
