"""Tables of 8 or 4 bits, for inference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ops_core import _checks as check
from ops_core._ops.embedding.arguments import with_batch
from ops_core._ops.embedding.quantized import check_layout
from ops_core._ops.embedding.schema import Schema
from ops_core._primitives.embedding import lookup as kernels
from ops_core._primitives.embedding.bags import Bags, joined, numbers_in
from ops_torch import _private
from ops_torch._backend import TORCH
from ops_torch._tables.fast_lookup import fast_lookup
from ops_torch._tables.lookup import lookup_params
from ops_torch.nn._base import WithSchema


class QuantizedTables(WithSchema):
    """What `quantize` makes of `EmbeddingTables`. It is called as they are, from any threads.

    Its `state_dict` has each table's bytes, under the key that the table had.
    """

    __module__ = "ops_torch.nn"

    def __init__(self, _schema: Schema, _bits: list[int], _data: list[Tensor]) -> None:
        super().__init__()
        self._schema, self._bits = _schema, joined(_bits)
        self._params = lookup_params(_schema.op, _schema.widths, **_schema.options())
        self.tables = torch.nn.Module()
        self.tables._buffers.update(zip(_schema.names, _data))

    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
        """What `embedding.lookup` gives, in float32."""
        tables: Any = [*self._modules["tables"]._buffers.values()]  # type: ignore[union-attr]
        if isinstance(weights, Tensor) and weights.is_floating_point():
            weights = weights.float()
        bags = Bags(self._rows(indices, offsets), offsets, weights, *self._params)
        out = None if is_dynamo_compiling() else fast_lookup(bags, tables, "float32", self._bits)
        if out is None:
            out = kernels.lookup(
                TORCH, with_batch(TORCH, bags, *bags[:3]), tables, self._bits, "float32"
            )
        return out

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, bits in zip(self._schema.names, numbers_in(self._bits)):
            if (data := state_dict.get(key := f"{prefix}tables.{name}")) is None:
                continue
            if data.dtype != torch.uint8:
                got = f"{data.dtype}. Load floats into the model before it is quantised"
                raise TypeError(check.wrong("QuantizedTables", key, "be uint8", got))
            check_layout("QuantizedTables", key, data, bits)
        super()._load_from_state_dict(state_dict, prefix, *args)


class Plan(NamedTuple):
    """How to quantise one module of a model."""

    schema: Schema
    tables: list[Tensor]
    names: Sequence[str]  # The keys of those tables in a mapping of bits.
    wrap: Callable[[QuantizedTables], torch.nn.Module]


def check_unchanged(part: torch.nn.Module, kind: Any, has_our_forward: bool = False) -> None:
    """Refuses a module with behaviour that its quantised form would lose."""
    is_replaced = "forward" in vars(part) and not has_our_forward
    if type(part).forward is not kind.forward or is_replaced or _private.has_hooks(part):
        expected = "have neither hooks nor a `forward` of their own, which would be lost"
        raise TypeError(check.wrong("quantize", "the tables", expected, type(part).__name__))
