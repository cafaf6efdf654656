"""What `nn.quantize` makes of TorchRec's collections."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torchrec
from torchrec.modules.embedding_configs import pooling_type_to_str
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from ops_core._ops.embedding.schema import Schema
from ops_torch._backend import TORCH
from ops_torch._devices import why_no_kernels
from ops_torch.compat.torchrec._batches import bags_of, batch_of
from ops_torch.compat.torchrec._lookup import COLLECTIONS, CollectionLookup, layers_of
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
        rows = self.quantized(batch.ids, bounds := batch.bounds())
        spans = [slice(*x) for x in pairwise(bounds.tolist())]
        return {
            name: torchrec.JaggedTensor(
                rows[x], batch.ids[x] if self._need_indices else None, sizes
            )
            for name, x, sizes in zip(names, spans, batch.offsets.diff().split(batch.strides))
        }


def plan_for(collection: Any) -> Plan | None:
    """The plan for a collection, accelerated or not. Any other module has none."""
    if not isinstance(collection, COLLECTIONS) or not layers_of(collection):
        return None
    pools = isinstance(collection, torchrec.EmbeddingBagCollection)
    check_unchanged(collection, COLLECTIONS[not pools], hasattr(collection, "_lookup"))
    tables = {name: layer.weight for name, layer in layers_of(collection).items()}
    configs = collection.embedding_bag_configs() if pools else collection.embedding_configs()
    is_stock = type(collection) in COLLECTIONS
    reason = CollectionLookup(collection).refusal() if is_stock else "it is of a subclass"
    if reason not in (None, *(why_no_kernels(x.device) for x in tables.values())):
        raise TypeError(f"quantize: a collection would give other results, as {reason}")
    by_table = zip(configs, get_embedding_names_by_table(configs))
    features = {name: config for config, names in by_table for name in names}
    schema = Schema.of(
        TORCH,
        type(collection).__name__,
        {name: tuple(x.shape) for name, x in tables.items()},
        {name: config.name for name, config in features.items()},
        {name: pooling_type_to_str(x.pooling) for name, x in features.items()} if pools else "none",
        "float32",
        "raise",
    )
    keys = [key for config in configs for key in config.feature_names]
    flags = pools and collection._is_weighted, not pools and collection._need_indices
    return Plan(
        schema, [*tables.values()], schema.names, partial(QuantizedCollection, keys, *flags)
    )
