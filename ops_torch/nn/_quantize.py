"""`quantize`, which finds a model's tables and copies it with quantised ones."""

from __future__ import annotations

import copy
import importlib
import sys
from collections.abc import Mapping
from typing import Any

import torch

from ops_core import _checks as check
from ops_core._ops.embedding.quantized import bits_by_table, refuse_sharded
from ops_torch import _private, embedding
from ops_torch.nn._dropins import Embedding, EmbeddingBag
from ops_torch.nn._serving import Plan, QuantizedTables, check_unchanged
from ops_torch.nn._serving_dropins import plan_for_layer
from ops_torch.nn._sharded import ShardedEmbeddingTables
from ops_torch.nn._tables import EmbeddingTables

_OP = "quantize"


def _plan_for(name: str, part: torch.nn.Module) -> Plan | None:
    if isinstance(part, ShardedEmbeddingTables):
        refuse_sharded(_OP)
    if isinstance(part, EmbeddingTables):
        check_unchanged(part, EmbeddingTables)
        return Plan(part._schema, part._arrays(), part._schema.names, lambda tables: tables)
    if isinstance(part, (Embedding, EmbeddingBag)):
        return plan_for_layer(name, part)
    if "torchrec" in sys.modules:
        return importlib.import_module("ops_torch.compat.torchrec._serving").plan_for(part)
    return None


def quantize(model: torch.nn.Module, bits: int | Mapping[str, int] = 8) -> Any:
    """Makes a copy of a model for inference, in which the tables are quantised.

    Those are `EmbeddingTables`, this package's `Embedding` and `EmbeddingBag`, and TorchRec's
    collections. The copy is in `eval` mode, and has no optimiser's state. No float table is copied
    on the way.

    Args:
        model: One of those, or a module that holds some. If it is on the meta device, so is the
            copy, which can then load a `state_dict` with `assign=True`.
        bits: 8 or 4, or a mapping by table, which leaves the others at 8. An `Embedding` or
            `EmbeddingBag` goes by its name in `named_modules`.

    Returns:
        The copy, with `QuantizedTables` in place of `EmbeddingTables`. The others become modules
        that are called as they were.

    >>> served = quantize(EmbeddingTables({"item": (9, 2)}, init=torch.nn.init.ones_), 4)
    >>> served(*served.batch({"item": [[3, 4]]})).tolist()
    [[2.0, 2.0]]
    """
    parts = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    plans = {id(part): plan for name, part in parts if (plan := _plan_for(name, part))}
    if not plans:
        raise TypeError(check.wrong(_OP, "model", "hold EmbeddingTables or other tables", "none"))
    if not all(
        _private.is_plain(x) for plan in plans.values() for x in plan.tables if not x.is_meta
    ):
        refuse_sharded(_OP)
    copies: dict[int, Any] = {}
    all_bits = bits_by_table(_OP, bits, [plan.names for plan in plans.values()])
    for (key, plan), counts in zip(plans.items(), all_bits):
        data = [embedding.quantize(x.detach(), n).data for x, n in zip(plan.tables, counts)]
        copies[key] = plan.wrap(QuantizedTables(plan.schema, counts, data))
    return copy.deepcopy(model, copies).eval()
