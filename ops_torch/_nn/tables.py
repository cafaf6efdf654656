"""Named tables on one device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from ops_core import _checks as check
from ops_core._ops.embedding.optimizers import Optimizer, zeros_on_huge_pages
from ops_core._ops.embedding.schema import Schema, by_name
from ops_torch._backend import TORCH
from ops_torch._nn.trained import Trained

Init: TypeAlias = Callable[[torch.Tensor], Any]


class EmbeddingTables(Trained):
    """Embedding tables that update themselves in the backward pass.

    Call the module with the `indices`, `offsets` and `weights` of a batch, as `lookup` takes them.
    The tables are buffers, so an ordinary optimiser of `model.parameters()` leaves them alone. They
    do not change in `eval` mode, under `no_grad`, or after `requires_grad_(False)`.

    Args:
        tables: Maps each table's name to its `(rows, width)`.
        optimizer: One of `ops_torch.embedding`.
        features: Maps each feature's name to its table's, in the order of the batch. By default
            each table is one feature.
        reduce, out_of_range: As for `lookup`. `reduce` may be a mapping by feature.
        dtype: That of the tables, or a mapping by table.
        init: A function that fills a table in place, or a mapping by table. The default is uniform
            within `rows ** -0.5` of 0.
        device: Where the tables are made.

    >>> tables = EmbeddingTables({"item": (9, 2)}, SGD(0.5), init=torch.nn.init.ones_)
    >>> tables(torch.tensor([3, 3]), torch.tensor([0, 2])).sum().backward()
    >>> tables["item"][2:4].tolist()
    [[1.0, 1.0], [0.0, 0.0]]
    """

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        optimizer: Optimizer,
        *,
        features: Mapping[str, str] | None = None,
        reduce: str | Mapping[str, str] = "sum",
        dtype: Any = "float32",
        out_of_range: str = "raise",
        init: Init | Mapping[str, Init] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        op, like, arrays = "EmbeddingTables", torch.empty(0, device=device), []
        schema = Schema.of(TORCH, op, tables, features, reduce, dtype, out_of_range)
        for number, own in enumerate(by_name(op, "init", init, schema.names, None)):
            table = zeros_on_huge_pages(TORCH, schema.shapes[number], schema.dtypes[number], like)
            arrays.append(table)
            bound = schema.bound(number)
            table.uniform_(-bound, bound) if own is None else own(table)
        super().__init__(optimizer, arrays, schema.options())
        self._schema = schema

    def forward(
        self, indices: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """What `embedding.lookup` gives, in float32 or wider. The weights get a gradient."""
        return self._looked_up(indices, offsets, weights)

    def __getitem__(self, name: str) -> torch.Tensor:
        """A table."""
        names = self._schema.names
        number = names.index(check.choice(self._schema.op, "a table's name", name, names))
        return getattr(self, self._attributes["tables"][number])

    def extra_repr(self) -> str:
        return f"{self._schema}, {self.optimizer}"

    def _entries(self, kind: str) -> Iterator[tuple[str, Any]]:
        return ((f"{kind}.{name}", x) for name, x in zip(self._schema.names, self._arrays(kind)))
