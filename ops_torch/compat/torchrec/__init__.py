"""Runs TorchRec's tables, and anything that calls `torch.ops.fbgemm`, on our kernels."""

from collections.abc import Mapping as _Mapping
from typing import Any as _Any

import torch

from ops_core._ops.embedding.optimizers import Optimizer as _Optimizer
from ops_torch.compat._reports import as_report as _as_report
from ops_torch.compat.torchrec._fbgemm_routing import Routing, route_fbgemm


def accelerate(
    model: torch.nn.Module,
    optimizer: _Optimizer | None = None,
    *,
    placement: str | _Mapping[str, str | int] | None = None,
    group: _Any = None,
) -> torch.nn.Module:
    """Runs each `EmbeddingBagCollection` and `EmbeddingCollection` in a model on our kernels.

    A collection keeps its type, parameters, attributes and hooks, so TorchRec's tools take it as
    they take a stock one. A table's gradient then costs the rows that were read, and so does a
    step of one of `ops_torch.optim`. Where our kernels would not give the same result, or cannot
    run, TorchRec's code reads the tables. It is an error if there is no collection.

    Args:
        model: Any module. It is changed in place.
        optimizer: One of `ops_torch.embedding`, to have the tables step in the backward pass.
            Each collection then gains `as_optimizer()` and `learning_rate`.
        placement: "auto", or any other of `distributed.Sharding`, to shard the tables. Every rank
            then makes this call. The rows are the first rank's, or are drawn if that has them on
            the meta device. Their gradient is that of the mean of the ranks' losses, as
            `DistributedDataParallel` gives the other parameters.
        group: The process group to shard them over, if it is not the default one.

    Returns:
        `model`.

    >>> import torchrec
    >>> bags = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(9, 4, "movie")])
    >>> [name for name, _ in accelerate(bags).named_parameters()]
    ['embedding_bags.movie.weight']
    """
    # Routing needs only FBGEMM, so TorchRec is not imported until now.
    from ops_torch.compat.torchrec import _models

    _models.accelerate(model, optimizer, placement, group)
    return model


def fusion_report(model: torch.nn.Module) -> dict[str, str]:
    """Says which of a model's collections run on our kernels, and why the others do not.

    Args:
        model: A module, after `accelerate`.

    Returns:
        For each collection, by name: "fused", or else the reason.

    >>> import torchrec
    >>> bags = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(9, 4, "movie")])
    >>> fusion_report(accelerate(bags))
    {'': 'fused'}
    """
    from ops_torch.compat.torchrec import _models

    return _as_report(_models.refusals(model))


def __getattr__(name: str) -> _Any:
    """The classes and hooks that a pickled model names. They need TorchRec."""
    if name == "QuantizedCollection":
        from ops_torch.compat.torchrec._serving import QuantizedCollection

        return QuantizedCollection
    lookups = "CollectionLookup", "ShardedCollectionLookup"
    steppers = "CollectionStepper", "ShardedCollectionStepper"
    if name not in (*lookups, *steppers, "save_shards", "load_shards"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ops_torch.compat.torchrec import _sharded

    return getattr(_sharded, name)


__all__ = ["Routing", "accelerate", "fusion_report", "route_fbgemm"]
