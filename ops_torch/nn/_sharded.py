"""Named tables across the ranks of a process group."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ops_core._distributed.placement import Placement
from ops_core._ops.embedding.optimizers import Optimizer
from ops_core._ops.embedding.schema import Schema, by_name, check_table
from ops_torch import _private
from ops_torch._group import ACROSS
from ops_torch._tables import optimizer_checkpoints
from ops_torch._tables.sharded_lookup import ShardedLookup
from ops_torch._tables.sharded_rows import RowLayout, ShardedRows, as_saved, lay_out_entries
from ops_torch._tables.sharded_stepper import ShardedStepper
from ops_torch._tables.steps import zeros
from ops_torch.nn._base import Tables
from ops_torch.nn._named import Init, NamedTables

_OP = "ShardedEmbeddingTables"


class ShardedEmbeddingTables(Tables):
    """`EmbeddingTables`, of which each rank of `group` holds a part and looks up its own batch.

    Every rank runs each forward and backward pass. Each table is a parameter of its whole shape on
    every rank, with `to_local()` for this rank's rows and `full_tensor()` for all of them.
    Clipping, `GradScaler`, optimisers and `DistributedDataParallel` take it beside any other
    parameters. `state_dict` has the keys of `EmbeddingTables`, with a DTensor for each table.

    Args:
        tables, optimizer, features, reduce, dtype, out_of_range, hashed, device: As for
            `EmbeddingTables`.
        group: A process group, or None for the default one.
        placement: As for `distributed.Sharding`.
        average_gradients: Whether a table's gradient is that of the mean of the ranks' losses, as
            `DistributedDataParallel` gives the other parameters, or that of their sum. The default
            is the mean without an `optimizer`, and the sum with one.
        init: As for `EmbeddingTables`. It fills a rank's part of a table.
    """

    __module__ = "ops_torch.nn"

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        optimizer: Optimizer | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        placement: str | Mapping[str, str | int] = "auto",
        features: Mapping[str, str] | None = None,
        reduce: str | Mapping[str, str] = "sum",
        dtype: Any = "float32",
        out_of_range: str = "raise",
        hashed: bool | Mapping[str, bool] = False,
        average_gradients: bool | None = None,
        init: Init | Mapping[str, Init] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        ranks, device = ACROSS.group(_OP, group), torch.empty(0, device=device).device
        options = features, reduce, dtype, out_of_range
        schema = Schema.of(ACROSS, _OP, tables, *options, is_sharded=True, hashed=hashed)
        plan = Placement.of(schema, ranks.size, placement)
        for place, width, kind in zip(plan.places, schema.widths, schema.dtypes):
            check_table(ACROSS, _OP, "tables", (place.share, width), kind)
        averages = optimizer is None if average_gradients is None else average_gradients
        layouts = RowLayout.of_tables(plan, group, ranks.rank(), 1 / ranks.size if averages else 1)
        parameters = []
        for layout, width, kind in zip(layouts, schema.widths, schema.dtypes):
            local = zeros((layout.rows.stop - layout.rows.start, width), kind, device)
            parameters.append(ShardedRows(local, layout, True))
        self._hold_shards(schema, parameters, optimizer, init)
        self.tables.reset_parameters()

    def _hold_shards(
        self, schema: Schema, tables: list[Any], optimizer: Any, init: Any = None
    ) -> None:
        names = schema.names
        inits = [
            schema.bound(number) if fill is None else partial(ShardedRows.fill_rows_, init=fill)
            for number, fill in enumerate(by_name(_OP, "init", init, names, None))
        ]
        self.tables = NamedTables(dict(zip(names, tables)), dict(zip(names, inits)))
        places = {name: (self.tables._parameters, name) for name in names}
        self._stepper = (
            None if optimizer is None else ShardedStepper(_OP, optimizer, places, is_sharded=True)
        )
        self._start(schema)

    def _start(self, schema: Schema) -> None:
        self._schema, self._lookup = schema, ShardedLookup(schema)
        optimizer_checkpoints.install()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, indices: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
        """What `embedding.lookup` gives for this rank's batch, in float32 or wider."""
        return self._lookup(
            self._arrays(), self._stepper, lambda: (self._rows(indices, offsets), offsets, weights)
        )

    def _entries(self) -> dict[str, Any]:
        """The sharded entries of `state_dict`."""
        entries = {f"tables.{name}": x for name, x in zip(self._schema.names, self._arrays())}
        entries |= {} if self._stepper is None else self._stepper.saved()
        return {key: x for key, x in entries.items() if isinstance(x, ShardedRows)}

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> Any:
        """Each table is a DTensor, which shares its memory with the parameter."""
        saved = super().state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        if not keep_vars:
            for key in saved.keys() & {prefix + key for key in self._entries()}:
                saved[key] = as_saved(saved[key])
        return saved

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        lay_out_entries(state_dict, {prefix + key: x for key, x in self._entries().items()})
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_lookup": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start(self._schema)


def _on_wrapping(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
    """Keeps DistributedDataParallel from overwriting every rank's rows with the first rank's.

    This is torch's hook for a new child module. DDP sets the model as one before it broadcasts.
    """
    if not isinstance(parent, DistributedDataParallel) or name != "module" or module is None:
        return
    # Some of TorchRec's modules refuse `named_parameters(remove_duplicate=False)`.
    tables = {
        f"{prefix}.{key}".lstrip("."): x
        for prefix, child in torch.nn.Module.named_modules(module, remove_duplicate=False)
        for key, x in child._parameters.items()
        if isinstance(x, ShardedRows)
    }
    if not tables:
        return
    replicas = dist.get_world_size(parent.process_group)
    for key, table in tables.items():
        if table.requires_grad and (ranks := table.row_layout.ranks().size) < replicas:
            raise ValueError(
                f"{_OP}: {key} is sharded over {ranks} of DistributedDataParallel's {replicas} "
                "ranks, so its copies would drift apart. Give both the same process group"
            )
    _private.keep_from_data_parallel(parent, module, set(tables))


torch.nn.modules.module.register_module_module_registration_hook(_on_wrapping)
