"""The lookup, stepper and checkpoints of a collection whose tables are sharded."""

from __future__ import annotations

from typing import Any

import torch
import torchrec
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from ops_torch._tables import optimizer_checkpoints
from ops_torch._tables.sharded_lookup import ShardedLookup
from ops_torch._tables.sharded_rows import as_saved, lay_out_entries
from ops_torch._tables.sharded_stepper import ShardedStepper
from ops_torch.compat.torchrec._batches import Batch, bags_of, batch_of
from ops_torch.compat.torchrec._lookup import CollectionLookup, layers_of
from ops_torch.compat.torchrec._stepper import CollectionStepper


class ShardedCollectionLookup(CollectionLookup):
    """TorchRec's code cannot read these tables, so whatever would fall back on it is an error."""

    __module__ = "ops_torch.compat.torchrec"

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self._sharded: ShardedLookup | None = None
        optimizer_checkpoints.install()

    def __call__(self, features: Any) -> Any:
        return (
            self._traced(features) if isinstance(features, torch.fx.Proxy) else self._run(features)
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, features: Any) -> Any:
        layers, stepper = layers_of(self.stock), self.stock._modules.get("_stepper")
        if stepper is not None:
            stepper.follow_layers(layers)
        self._sharded = self._sharded or ShardedLookup(self.schema())
        sequences: list[Batch] = []

        def batch() -> tuple[Any, ...]:
            if reason := self.refusal():
                raise RuntimeError(f"{self._op}: it cannot read sharded tables, as {reason}")
            given = maybe_td_to_kjt(features, None)
            if self._pools:
                return bags_of(self._op, given, self._keys, self.stock._is_weighted)
            sequences.append(found := batch_of(self._op, given, self._keys, False))
            return found.ids, found.bounds(), None

        out = self._sharded([layer.weight for layer in layers.values()], stepper, batch)
        if self._pools:
            return torchrec.KeyedTensor(self._names, self.stock._lengths_per_embedding, out.float())
        counts = sequences[0].counts()
        return self._by_name(sequences[0], counts, out.unsafe_split_with_sizes(counts)[1:-1])


class ShardedCollectionStepper(ShardedStepper, CollectionStepper):
    __module__ = "ops_torch.compat.torchrec"
    _is_for_shards = True


def save_shards(layer: Any, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    """A layer's hook after `state_dict`. With `keep_vars` the entry stays the parameter."""
    if state_dict[key := f"{prefix}weight"] is not layer.weight:
        state_dict[key] = as_saved(state_dict[key])


def load_shards(layer: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A layer's hook before `load_state_dict`."""
    lay_out_entries(state_dict, {f"{prefix}weight": layer.weight})


save_shards.__module__ = load_shards.__module__ = "ops_torch.compat.torchrec"
