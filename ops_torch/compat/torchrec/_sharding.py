"""Shards the tables of a model's collections over a process group, in place."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ops_core._distributed.placement import Placement
from ops_core._ops.embedding.schema import Schema, by_name
from ops_torch import _private
from ops_torch._devices import why_no_kernels
from ops_torch._group import ACROSS
from ops_torch._tables.sharded_rows import RowLayout, ShardedRows
from ops_torch._tables.steps import zeros
from ops_torch.compat.torchrec._lookup import configs_of, layers_of
from ops_torch.compat.torchrec._sharded import ShardedCollectionLookup, load_shards, save_shards

_OP = "accelerate"


def shard(
    modules: Sequence[torch.nn.Module], collections: Sequence[Any], placement: Any, group: Any
) -> None:
    """A collective call. Every check and message comes before the first table changes."""
    ranks = ACROSS.group(_OP, group)
    lookups = [ShardedCollectionLookup(copy.copy(x)) for x in collections]
    _check(modules, lookups)
    layers = [layer for x in collections for layer in layers_of(x).values()]
    plan = _placement([x.schema() for x in lookups], ranks.size, placement)
    layouts = RowLayout.of_tables(plan, group, ranks.rank(), 1 / ranks.size)

    found: list[Any] = [None] * ranks.size
    dist.all_gather_object(found, (plan, [x.weight.is_meta for x in layers]), group)
    if any(other != plan for other, _ in found):
        raise ValueError(f"{_OP}: expected the same tables and placement on every rank")
    configs, tables = [config for x in collections for config in configs_of(x)], []
    for layer, layout, config, is_unfilled in zip(layers, layouts, configs, found[0][1]):
        whole, height = layer.weight, layout.rows.stop - layout.rows.start
        device = _real_device(modules, group) if whole.is_meta else whole.device
        if reason := why_no_kernels(device):
            raise ValueError(f"{_OP}: cannot shard table {config.name!r}, as {reason}")
        local = zeros((height, whole.shape[1]), whole.dtype, device)
        tables.append(ShardedRows(local, layout, whole.requires_grad))
        with torch.no_grad():
            if is_unfilled:
                tables[-1].fill_rows_(config.init_fn)
            else:
                _take_first_ranks(whole, local, layout)

    for layer, table in zip(layers, tables):
        # The parameter stays the same object, so an optimiser that has it does not lose it.
        torch.utils.swap_tensors(layer.weight, table)
        layer.register_state_dict_post_hook(save_shards)
        layer.register_load_state_dict_pre_hook(load_shards)
    for collection, lookup in zip(collections, lookups):
        collection._device = lookup.stock._device = next(collection.parameters()).device
        vars(lookup.stock).pop("_lookup", None)
        vars(lookup.stock).pop("forward", None)
        collection._lookup, collection.forward = lookup, lookup.forward


def _check(modules: Sequence[torch.nn.Module], lookups: Sequence[ShardedCollectionLookup]) -> None:
    if any(isinstance(module, DistributedDataParallel) for module in modules):
        raise ValueError(f"{_OP}: shard the tables before DistributedDataParallel wraps the model")
    holders = Counter(id(x) for module in modules for x in module._parameters.values())
    holders.update(id(layer) for x in lookups for layer in layers_of(x.stock).values())
    for lookup in lookups:
        if reason := lookup.refusal_of_layers():
            raise ValueError(f"{_OP}: cannot shard a collection, as {reason}")
        for name, layer in layers_of(lookup.stock).items():
            is_tied = holders[id(layer)] + holders[id(layer.weight)] > 2
            if reason := "it is tied to another layer" if is_tied else _obstacle(layer.weight):
                raise ValueError(f"{_OP}: cannot shard table {name!r}, as {reason}")


def _obstacle(table: Tensor) -> str | None:
    if isinstance(table, ShardedRows) or hasattr(table, "device_mesh"):
        return "it is sharded already"
    if hasattr(table, "_in_backward_optimizers") or _private.has_gradient_hooks(table):
        return "it has a hook or steps in backward. Pass the optimizer with the placement"
    if not _private.is_swappable(table):
        return "a view, a graph or a wrapper refers to it. Shard the model before using it"
    return None


def _placement(schemas: Sequence[Schema], ranks: int, placement: Any) -> Placement:
    """Places all collections' tables together. Two may have one name, so they go by number."""
    names, whole = [name for x in schemas for name in x.names], schemas[0]
    for x in schemas[1:]:
        features = (*whole.features, *[len(whole.shapes) + table for table in x.features])
        shapes, dtypes = whole.shapes + x.shapes, whole.dtypes + x.dtypes
        whole = replace(whole, shapes=shapes, dtypes=dtypes, features=features)
    whole = replace(whole, op=_OP, names=tuple(map(str, range(len(names)))))
    if isinstance(placement, Mapping):
        placement = dict(zip(whole.names, by_name(_OP, "placement", placement, names, "rows")))
    return Placement.of(whole, ranks, placement)


def _real_device(modules: Sequence[torch.nn.Module], group: Any) -> torch.device:
    """Where tables on the meta device go: beside the other parameters, or where the group works."""
    real = (x.device for module in modules for x in module.parameters(False) if not x.is_meta)
    return next(real, None) or torch.device("cuda" if "nccl" in dist.get_backend(group) else "cpu")


def _take_first_ranks(whole: Tensor, local: Tensor, layout: RowLayout) -> None:
    """Fills `local` with the first rank's rows, as `DistributedDataParallel` would."""
    peers = layout.peers
    flat, nothing = local.flatten().view(torch.uint8), [0] * (peers.count - 1)
    if layout.rank > 0:
        peers.through_the_group(flat, [len(flat), *nothing[1:]], flat.new_empty(0), nothing)
        return
    local.copy_(whole[layout.rows])
    rest = whole[layout.rows.stop :].contiguous().flatten().view(torch.uint8)
    sizes = [(b - a) * whole.shape[1] * whole.itemsize for a, b in pairwise(layout.bounds[1:])]
    peers.through_the_group(flat.new_empty(0), nothing, rest, sizes)
