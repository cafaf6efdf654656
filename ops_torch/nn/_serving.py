"""Tables of 8 or 4 bits, for inference."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ops_core import _checks as check
from ops_core._ops.embedding.arguments import with_batch
from ops_core._ops.embedding.quantized import bits_by_table, check_layout
from ops_core._ops.embedding.schema import Schema
from ops_core._primitives.embedding import lookup as kernels
from ops_core._primitives.embedding.bags import Bags, joined, numbers_in
from ops_torch import _private, embedding
from ops_torch._backend import TORCH
from ops_torch._tables.fast_lookup import fast_lookup
from ops_torch._tables.lookup import lookup_params
from ops_torch.nn._base import WithSchema
from ops_torch.nn._sharded import ShardedEmbeddingTables
from ops_torch.nn._tables import EmbeddingTables

_OP = "quantize"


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
        out = None if is_compiling() else fast_lookup(bags, tables, "float32", self._bits)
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


def quantize(model: torch.nn.Module, bits: int | Mapping[str, int] = 8) -> Any:
    """Makes a copy of a model for inference, in which all `EmbeddingTables` are quantised.

    The copy is in `eval` mode, and has no optimiser's state. No float table is copied on the way.

    Args:
        model: `EmbeddingTables`, or a module that holds some. If it is on the meta device, so is
            the copy, which can then load a `state_dict` with `assign=True`.
        bits: 8 or 4, or a mapping by table, which leaves the others at 8.

    Returns:
        The copy, with `QuantizedTables` in place of the tables.

    >>> served = quantize(EmbeddingTables({"item": (9, 2)}, init=torch.nn.init.ones_), 4)
    >>> served(*served.batch({"item": [[3, 4]]})).tolist()
    [[2.0, 2.0]]
    """
    parts = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    if any(isinstance(part, ShardedEmbeddingTables) for part in parts):
        got = "sharded ones. Load their checkpoint into EmbeddingTables first"
        raise TypeError(check.wrong(_OP, "model", "hold EmbeddingTables", got))
    found = [part for part in parts if isinstance(part, EmbeddingTables)]
    if not found:
        raise TypeError(check.wrong(_OP, "model", "hold EmbeddingTables", "none"))
    copies: dict[int, Any] = {}
    for part, counts in zip(found, bits_by_table(_OP, bits, [x._schema.names for x in found])):
        if type(part).forward is not EmbeddingTables.forward or _private.has_hooks(part):
            expected = "have neither hooks nor a `forward` of their own, which would be lost"
            raise TypeError(check.wrong(_OP, "the tables", expected, type(part).__name__))
        data = [embedding.quantize(x.detach(), n).data for x, n in zip(part._arrays(), counts)]
        copies[id(part)] = QuantizedTables(part._schema, counts, data)
    return copy.deepcopy(model, copies).eval()
