"""Tables of 8 or 4 bits, for inference."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from ops_core import _checks as check
from ops_core._ops.embedding.quantized import bits_by_table, refuse_sharded
from ops_core._ops.embedding.schema import Schema
from ops_jax import embedding
from ops_jax.nn._sharded import ShardedEmbeddingTables
from ops_jax.nn._tables import EmbeddingTables, WithSchema
from ops_jax.nn._trained import Table

_OP = "quantize"


class QuantizedTables(WithSchema):
    """What `quantize` makes of `EmbeddingTables`. It is called as they are.

    Each table's bytes are a `Table` in `self.tables`, by name.
    """

    def __init__(self, _schema: Schema, _bits: list[int], _data: list[jax.Array]) -> None:
        self._schema, self._bits = _schema, tuple(_bits)
        self.tables = nnx.data({name: Table(x) for name, x in zip(_schema.names, _data)})

    def __call__(self, indices: Any, offsets: Any, weights: Any = None) -> jax.Array:
        """What `embedding.lookup` gives, in float32."""
        pairs = zip(self._schema.names, self._bits)
        tables = [embedding.Quantized(self.tables[name].get_value(), bits) for name, bits in pairs]
        return self._look_up(tables, indices, offsets, weights, "float32")


def quantize(model: nnx.Module, bits: int | Mapping[str, int] = 8) -> Any:
    """Makes a copy of a model for inference, in which all `EmbeddingTables` are quantised.

    The copy is in `eval` mode, and has no optimiser's state.

    Args:
        model: `EmbeddingTables`, or a module that holds some.
        bits: 8 or 4, or a mapping by table, which leaves the others at 8.

    Returns:
        The copy, with `QuantizedTables` in place of the tables.

    >>> served = quantize(EmbeddingTables({"item": (9, 2)}, init=nnx.initializers.ones, rngs=rngs))
    >>> served(*served.batch({"item": [[3, 4]]})).tolist()
    [[2.0, 2.0]]
    """
    parts = [x for _, x in nnx.iter_modules(model)] if isinstance(model, nnx.Module) else []
    if any(isinstance(part, ShardedEmbeddingTables) for part in parts):
        refuse_sharded(_OP)
    names = [part._schema.names for part in parts if isinstance(part, EmbeddingTables)]
    if not names:
        raise TypeError(check.wrong(_OP, "model", "hold EmbeddingTables", "none"))
    counts = dict(zip(names, bits_by_table(_OP, bits, names)))

    def replaced(_: Any, part: Any) -> Any:
        if not isinstance(part, EmbeddingTables):
            return part
        if type(part).__call__ is not EmbeddingTables.__call__:
            expected = "have no `__call__` of their own, which would be lost"
            raise TypeError(check.wrong(_OP, "the tables", expected, type(part).__name__))
        wanted = counts[part._schema.names]
        data = [embedding.quantize(*x).data for x in zip(part._arrays(part.tables), wanted)]
        return QuantizedTables(part._schema, wanted, data)

    served: Any = nnx.recursive_map(replaced, nnx.clone(model))
    served.eval()
    return served
