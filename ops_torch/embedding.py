"""Embedding tables: lookups in many at once, and optimiser steps on the rows that were used."""

from typing import Any as _Any

import torch

from ops_core._ops.embedding import batches as _batches
from ops_core._ops.embedding import lookups as _lookups
from ops_core._ops.embedding import optimizers as _optimizers
from ops_core._ops.embedding import quantized as _quantized
from ops_core._ops.embedding import updates as _updates
from ops_core._ops.embedding.optimizers import State
from ops_core._ops.embedding.quantized import Quantized
from ops_core._public import public_function as _public_function
from ops_torch import _private
from ops_torch._backend import TORCH as _TORCH
from ops_torch._jagged import Jagged as _Jagged
from ops_torch._public import public as _public

lookup = _public(_lookups.lookup, __name__)
update = torch.no_grad()(_public(_updates.update, __name__))
sparse_gradient = _public(_updates.sparse_gradient, __name__)
quantize = _public(_quantized.quantize, __name__)
dequantize = _public(_quantized.dequantize, __name__)
batch = _public_function(_batches.batch, _Jagged, __name__)


class SGD(_optimizers.SGD):
    __doc__, _xp = _optimizers.SGD.__doc__, _TORCH


class Adagrad(_optimizers.Adagrad):
    __doc__, _xp = _optimizers.Adagrad.__doc__, _TORCH


class RowwiseAdagrad(_optimizers.RowwiseAdagrad):
    __doc__, _xp = _optimizers.RowwiseAdagrad.__doc__, _TORCH


class Adam(_optimizers.Adam):
    __doc__, _xp = _optimizers.Adam.__doc__, _TORCH


def _sample(x: _Any, rows: slice) -> _Any:
    if not _Jagged._is_readable(x) or _private.has_lost_storage(x):
        return None
    is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    # A storage that NumPy has seen can no longer be resized.
    return None if is_capturing else _Jagged._to_host(x[rows].clone())


_quantized.SAMPLERS.append(_sample)
_private.register_namedtuple(State, serialized_type_name="jagged_ops.State")
_private.register_holder(Quantized, "data", "bits", "jagged_ops.Quantized")
torch.serialization.add_safe_globals([State, Quantized, SGD, Adagrad, RowwiseAdagrad, Adam])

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
