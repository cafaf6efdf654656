"""Embedding tables as modules, whose gradients cost the rows that were read."""

# Pickled models name the classes that are imported under their own names here.
from ops_torch._tables.sharded_rows import ShardedRows as ShardedRows
from ops_torch._tables.sharded_stepper import ShardedStepper as ShardedStepper
from ops_torch._tables.stepper import Stepper as Stepper
from ops_torch.nn._dropins import Embedding, EmbeddingBag
from ops_torch.nn._named import NamedTables as NamedTables
from ops_torch.nn._quantize import quantize
from ops_torch.nn._serving import QuantizedTables
from ops_torch.nn._serving_dropins import QuantizedLayer as QuantizedLayer
from ops_torch.nn._sharded import ShardedEmbeddingTables
from ops_torch.nn._tables import EmbeddingTables

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingTables",
    "QuantizedTables",
    "ShardedEmbeddingTables",
    "quantize",
]
