"""Embedding tables: lookups in many at once, and optimiser steps on the rows that were used."""

from typing import Any as _Any

import jax

from ops_core._ops.embedding import batches as _batches
from ops_core._ops.embedding import lookups as _lookups
from ops_core._ops.embedding import optimizers as _optimizers
from ops_core._ops.embedding import quantized as _quantized
from ops_core._ops.embedding import updates as _updates
from ops_core._ops.embedding.optimizers import State
from ops_core._ops.embedding.quantized import Quantized
from ops_core._public import public_function as _public_function
from ops_jax._backend import JAX as _JAX
from ops_jax._jagged import Jagged as _Jagged
from ops_jax._public import public as _public

lookup = _public(_lookups.lookup, __name__)
update = _public(_updates.update, __name__)
sparse_gradient = _public(_updates.sparse_gradient, __name__)
quantize = _public(_quantized.quantize, __name__)
dequantize = _public(_quantized.dequantize, __name__)
batch = _public_function(_batches.batch, _Jagged, __name__)


@jax.tree_util.register_static
class SGD(_optimizers.SGD):
    __doc__, _xp = _optimizers.SGD.__doc__, _JAX


@jax.tree_util.register_static
class Adagrad(_optimizers.Adagrad):
    __doc__, _xp = _optimizers.Adagrad.__doc__, _JAX


@jax.tree_util.register_static
class RowwiseAdagrad(_optimizers.RowwiseAdagrad):
    __doc__, _xp = _optimizers.RowwiseAdagrad.__doc__, _JAX


@jax.tree_util.register_static
class Adam(_optimizers.Adam):
    __doc__, _xp = _optimizers.Adam.__doc__, _JAX


def _sample(x: _Any, rows: slice) -> _Any:
    if not _Jagged._is_readable(x) or (isinstance(x, jax.Array) and x.is_deleted()):
        return None
    if isinstance(x, jax.Array) and x.sharding.shard_shape(x.shape)[1] < x.shape[1]:
        return None
    shard = x.addressable_data(0) if isinstance(x, jax.Array) else x
    with jax.ensure_compile_time_eval():
        return _Jagged._to_host(shard if _Jagged._is_on_cpu(shard) else shard[rows], rows)


_quantized.SAMPLERS.append(_sample)
jax.export.register_namedtuple_serialization(State, serialized_name="jagged_ops.State")
jax.tree_util.register_dataclass(Quantized, data_fields=["data"], meta_fields=["bits"])
jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jagged_ops.Quantized",
    serialize_auxdata=bytes,
    deserialize_auxdata=tuple,
    from_children=lambda bits, data: Quantized(data[0], bits[0]),
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Quantized",
    "RowwiseAdagrad",
    "State",
    "batch",
    "dequantize",
    "lookup",
    "quantize",
    "sparse_gradient",
    "update",
]
