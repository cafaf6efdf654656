"""Embedding tables for Flax NNX, which train beside an optax optimiser. This module needs flax."""

from ops_jax._nn.gradients import value_and_grad
from ops_jax._nn.sharded import ShardedEmbeddingTables
from ops_jax._nn.tables import EmbeddingTables
from ops_jax._nn.trained import Table, TableState

__all__ = ["EmbeddingTables", "ShardedEmbeddingTables", "Table", "TableState", "value_and_grad"]
