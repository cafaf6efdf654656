"""Embedding tables for Flax NNX, as parameters like any other. This module needs flax."""

from ops_jax.nn._gradients import value_and_grad
from ops_jax.nn._layouts import FixedLayout
from ops_jax.nn._optimizer import Optimizer
from ops_jax.nn._serving import QuantizedTables, quantize
from ops_jax.nn._sharded import ShardedEmbeddingTables
from ops_jax.nn._tables import EmbeddingTables, TableSchema
from ops_jax.nn._trained import Table, TableState

__all__ = [
    "EmbeddingTables",
    "Optimizer",
    "QuantizedTables",
    "ShardedEmbeddingTables",
    "Table",
    "TableState",
    "quantize",
    "value_and_grad",
]

# So that pickles name the public path.
for _class in (
    EmbeddingTables,
    FixedLayout,
    Optimizer,
    QuantizedTables,
    ShardedEmbeddingTables,
    Table,
    TableSchema,
    TableState,
):
    _class.__module__ = __name__
