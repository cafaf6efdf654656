"""Embedding tables that train themselves in the backward pass."""

from ops_torch._nn.sharded import ShardedEmbeddingTables
from ops_torch._nn.tables import EmbeddingTables

__all__ = ["EmbeddingTables", "ShardedEmbeddingTables"]
