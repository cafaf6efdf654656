"""A `KeyedJaggedTensor`, as the ids and offsets that a lookup takes."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_torch import jagged_select, lengths_to_offsets


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor
    weights: Tensor | None
    strides: list[int]  # Each key's number of bags.

    def bounds(self) -> Tensor:
        """The offsets at which one key's ids end and the next one's begin."""
        return self.offsets.index_select(0, _starts(self.strides, self.offsets))

    def counts(self) -> list[int]:
        """Each key's number of ids, between those of the slack before and after."""
        cuts = [0, *self.bounds().tolist(), self.ids.shape[0]]
        return [stop - start for start, stop in pairwise(cuts)]


def _starts(strides: list[int], like: Tensor) -> Tensor:
    return torch.tensor([0, *accumulate(strides)], device=like.device)


def batch_of(op: str, features: Any, wanted: list[str], is_weighted: bool) -> Batch:
    """The wanted keys, in that order. FBGEMM's `permute` has no gradient for a repeated key."""
    keys, weights = features.keys(), features.weights() if is_weighted else None
    batch = Batch(features.values(), features.offsets(), weights, features.stride_per_key())
    if keys == wanted:
        return batch
    if missing := [key for key in wanted if key not in keys]:
        raise KeyError(f"{op}: the features have no {missing}")
    order, starts = [keys.index(key) for key in wanted], _starts(batch.strides, batch.ids)
    picks, bounds = starts.new_tensor(order), batch.offsets[starts]
    strides = [batch.strides[key] for key in order]
    lengths = jagged_select(features.lengths(), starts, picks, capacity=sum(strides))[0]
    return Batch(
        jagged_select(batch.ids, bounds, picks)[0],
        lengths_to_offsets(lengths),
        None if weights is None else jagged_select(weights, bounds, picks)[0],
        strides,
    )


def bags_of(op: str, features: Any, wanted: list[str], is_weighted: bool) -> tuple[Any, ...]:
    """Ids, offsets and weights, with one bag for each key and example."""
    ids, offsets, weights, strides = batch_of(op, features, wanted, is_weighted)
    if (inverse := features.inverse_indices_or_none()) is not None:
        # Each key has only its distinct bags, and the inverse says which one each example has.
        keys, picks = inverse
        sizes = picks.new_tensor(strides)
        rows = picks[[keys.index(key) for key in wanted]]
        # A pick past its key's bags becomes -2, which `jagged_select` refuses.
        bags = torch.where(rows < sizes[:, None], rows + (sizes.cumsum(0) - sizes)[:, None], -2)
        if weights is not None:
            weights = jagged_select(weights, offsets, bags.flatten())[0]
        ids, offsets = jagged_select(ids, offsets, bags.flatten())
    elif features.variable_stride_per_key() and any(x != strides[0] for x in strides):
        raise ValueError(f"{op}: keys of unequal strides need inverse_indices")
    return ids, offsets, weights
