"""What `quantize` makes of `Embedding` and `EmbeddingBag`.

Neither has a `weight`, so code that reads one fails, and does not take the bytes for floats.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ops_core import _checks as check
from ops_core._ops.embedding.schema import Schema
from ops_torch._backend import TORCH
from ops_torch.nn._dropins import Embedding, EmbeddingBag, Options, as_bags, padding_of
from ops_torch.nn._serving import Plan, QuantizedTables, check_unchanged


class QuantizedLayer(torch.nn.Module):
    """A quantised `Embedding` or `EmbeddingBag`, which is called as that was."""

    __module__ = "ops_torch.nn"

    def __init__(self, _options: Options, _tables: QuantizedTables) -> None:
        super().__init__()
        self.quantized = _tables
        self._options: Any = tuple(_options)  # A pickle then names no private class.
        ((self.num_embeddings, self.embedding_dim),) = _tables._schema.shapes

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        options, schema = Options(*self._options), self.quantized._schema
        if input.is_nested or (
            options.reduce != "none" and input.ndim != 2 - (offsets is not None)
        ):
            expected = "be a dense vector with offsets, or a matrix without"
            raise ValueError(check.wrong(schema.op, "input", expected, f"{input.ndim} axes"))
        # To our kernels -1 is padding, where torch's layers refuse it.
        ids = input.masked_fill(input == -1, -2)
        out = self.quantized(*as_bags(ids, offsets, per_sample_weights, options)[:3])
        out = out.unflatten(0, input.shape or (1,)) if options.reduce == "none" else out
        return TORCH.cast(out if input.ndim else out[0], schema.dtypes[0])


def plan_for_layer(name: str, layer: Embedding | EmbeddingBag) -> Plan:
    table, is_bag = layer.weight, isinstance(layer, EmbeddingBag)
    check_unchanged(layer, EmbeddingBag if is_bag else Embedding)
    if isinstance(layer, EmbeddingBag):
        has_last = layer.include_last_offset
        options = Options(layer.mode, padding_of(layer, table), has_last_offset=has_last)
    else:
        options = Options("none", None)
    if options.reduce == "max" or layer.max_norm is not None:
        got = f"one in {name or 'the model'!r}"
        raise TypeError(check.wrong("quantize", "layers", 'have no max_norm or mode="max"', got))
    shapes, op = {"weight": tuple(table.shape)}, type(layer).__name__
    schema = Schema.of(TORCH, op, shapes, None, options.reduce, table.dtype, "raise")
    return Plan(schema, [table], [name], partial(QuantizedLayer, options))
