"""What `nn.quantize` makes of TorchRec's collections."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torchrec
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from ops_torch.compat.torchrec._batches import bags_of, batch_of
from ops_torch.compat.torchrec._lookup import (
    COLLECTIONS,
    CollectionLookup,
    layers_of,
    sequences_by_name,
)
from ops_torch.nn._serving import Plan, QuantizedTables, check_unchanged


class QuantizedCollection(torch.nn.Module):
    """A quantised `EmbeddingBagCollection` or `EmbeddingCollection`, called as that was."""

    __module__ = "ops_torch.compat.torchrec"

    def __init__(
        self, _keys: list[str], _is_weighted: bool, _need_indices: bool, _tables: QuantizedTables
    ) -> None:
        super().__init__()
        self._keys, self._is_weighted, self._need_indices = _keys, _is_weighted, _need_indices
        self.quantized = _tables
        self._widths = [_tables._schema.width_of(i) for i in range(len(_keys))]

    def forward(self, features: Any) -> Any:
        features, schema = maybe_td_to_kjt(features, None), self.quantized._schema
        names = list(schema.feature_names)
        if schema.reduce != "none":
            pooled = self.quantized(*bags_of(schema.op, features, self._keys, self._is_weighted))
            return torchrec.KeyedTensor(names, self._widths, pooled)
        batch = batch_of(schema.op, features, self._keys, False)
        counts = batch.counts()
        rows = self.quantized(batch.ids, batch.bounds()).unsafe_split_with_sizes(counts)[1:-1]
        return sequences_by_name(names, batch, counts, rows, self._need_indices)


def plan_for(collection: Any) -> Plan | None:
    """The plan for a collection, accelerated or not. Any other module has none."""
    if not isinstance(collection, COLLECTIONS) or not layers_of(collection):
        return None
    if type(collection) not in COLLECTIONS:
        raise TypeError(f"quantize: {type(collection).__name__} is a subclass of a collection")
    check_unchanged(collection, type(collection), hasattr(collection, "_lookup"))
    lookup = CollectionLookup(collection)
    if reason := lookup.refusal_of_layers():
        raise TypeError(f"quantize: a collection would give other results, as {reason}")
    schema, tables = lookup.schema(), [x.weight for x in layers_of(collection).values()]
    flags = getattr(collection, "_is_weighted", False), getattr(collection, "_need_indices", False)
    return Plan(schema, tables, schema.names, partial(QuantizedCollection, lookup._keys, *flags))
