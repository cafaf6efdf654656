"""Runs TorchRec's tables on ours, and anything that calls `torch.ops.fbgemm` on our kernels."""

import torch

from ops_core._ops.embedding.optimizers import Optimizer as _Optimizer
from ops_torch._integrations.fbgemm_routing import Routing, route_fbgemm


def accelerate(model: torch.nn.Module, optimizer: _Optimizer) -> torch.nn.Module:
    """Replaces each `EmbeddingBagCollection` and `EmbeddingCollection` in a model with ours.

    The model is changed in place and returned; if it is itself a collection, use the result. Ours
    take and give the same types, start from the same rows, and have the same `state_dict` keys.
    `optimizer`, one of `ops_torch.embedding`, updates them in the backward pass. It is an error if
    there is no collection, or if a table is tied to another module's weight.
    """
    # Routing needs only FBGEMM, so TorchRec is not imported until now.
    from ops_torch._integrations.torchrec import replace_collections

    return replace_collections(model, optimizer)


__all__ = ["Routing", "accelerate", "route_fbgemm"]
