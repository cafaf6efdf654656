"""Finds the collections in a model, and accelerates them."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.quant import embedding_modules as quantized

from ops_core._ops.embedding.optimizers import Optimizer, checked_optimizer
from ops_torch import _private
from ops_torch._tables.steps import zeros
from ops_torch.compat._reports import NOT_ACCELERATED, modules_of
from ops_torch.compat.torchrec._lookup import COLLECTIONS, CollectionLookup, layers_of
from ops_torch.compat.torchrec._sharded import ShardedCollectionLookup, ShardedCollectionStepper
from ops_torch.compat.torchrec._sharding import shard
from ops_torch.compat.torchrec._stepper import CollectionStepper, check_layers

_SHARDED = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)
_QUANTIZED = (quantized.EmbeddingBagCollection, quantized.EmbeddingCollection)


def _has_other_forward(collection: Any) -> bool:
    return "forward" in vars(collection) and not hasattr(collection, "_lookup")


def accelerate(
    model: torch.nn.Module, optimizer: Optimizer | None, placement: Any, group: Any
) -> None:
    """Checks all collections before it changes any, so that an error leaves the model as it was."""
    modules = [module for _, module in modules_of("accelerate", model)]
    found = [module for module in modules if type(module) in COLLECTIONS]
    is_sharded = any(isinstance(module, _SHARDED) for module in modules)
    if not (found or is_sharded):
        raise ValueError("accelerate: expected a model with one of TorchRec's collections in it")
    if optimizer is not None:
        checked_optimizer("accelerate", optimizer)
        if is_sharded:
            raise ValueError("accelerate: pass an optimizer before DistributedModelParallel")
        for collection in found:
            _check_can_step(collection)
    if placement is not None or group is not None:
        if is_sharded:
            raise ValueError("accelerate: DistributedModelParallel has sharded this model already")
        if any(map(_has_other_forward, found)):
            raise ValueError(
                "accelerate: pass a placement before a collection's forward is replaced"
            )
        if filled := [collection for collection in found if layers_of(collection)]:
            shard(modules, filled, "auto" if placement is None else placement, group)
    for collection in found:
        if _has_other_forward(collection) or not layers_of(collection):
            continue
        if not hasattr(collection, "_lookup"):
            collection._lookup = CollectionLookup(copy.copy(collection))
            collection.forward = collection._lookup.forward
        for table in collection.parameters():
            _move_to_huge_pages(table)
        if optimizer is not None:
            has_shards = isinstance(collection._lookup, ShardedCollectionLookup)
            kind = ShardedCollectionStepper if has_shards else CollectionStepper
            collection._stepper = kind(collection, optimizer, layers_of(collection))
            collection._lookup.keep_stepper_alive()


def _check_can_step(collection: Any) -> None:
    if hasattr(collection, "_stepper"):
        raise ValueError("accelerate: a collection already has an optimizer")
    if _has_other_forward(collection):
        raise ValueError("accelerate: pass an optimizer before a collection's forward is replaced")
    check_layers("accelerate", layers_of(collection))


def _move_to_huge_pages(table: torch.Tensor) -> None:
    """Huge pages speed up random reads. A table whose memory is shared stays where it is."""
    if not (_private.is_plain(table) and table.is_cpu and table.nbytes >= 2**21):
        return
    if table.untyped_storage().resizable() and not (
        table.is_shared() or _private.has_aliases(table)
    ):
        table.data = zeros(table.shape, table.dtype, table.device).copy_(table.detach())


def refusals(model: torch.nn.Module) -> dict[str, str | None]:
    """For each collection, why it does not run on our kernels, or None."""
    found: dict[str, str | None] = {}
    for name, module in modules_of("fusion_report", model):
        if isinstance(module, _SHARDED):
            found[name] = "DistributedModelParallel has replaced it by FBGEMM's tables"
        elif isinstance(module, _QUANTIZED):
            found[name] = "TorchRec has quantised it"
        elif not isinstance(module, COLLECTIONS):
            continue
        elif type(module) not in COLLECTIONS:
            found[name] = f"{type(module).__name__} is a subclass of a collection"
        elif _has_other_forward(module):
            found[name] = "its forward has been replaced"
        else:
            found[name] = (
                module._lookup.refusal() if hasattr(module, "_lookup") else NOT_ACCELERATED
            )
    return found
