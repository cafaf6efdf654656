"""Steps sharded tables in the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ops_core._primitives.embedding.bags import Bags
from ops_torch._tables.stepper import Stepper


class ShardedStepper(Stepper):
    """A stepper with which all ranks take a step, or none does."""

    __module__ = "ops_torch.nn"

    def agree(self, is_finite: bool) -> bool:
        table: Any = self._tables[0]
        return bool(table.row_layout.peers.gathered([int(is_finite)], table.device).all())

    def takes(
        self, bags: Bags, tables: Sequence[Tensor], wanted: Sequence[bool], cotangent: Tensor
    ) -> bool:
        """Here `tables` come from `local_parts`, whose autograd node has the parameters."""
        node: Any = next((x.grad_fn for x in tables if x.requires_grad), None)
        is_scaled = node.scales and node.tables[0].row_layout.gradient_scale != 1
        node.is_taken = not is_scaled and super().takes(bags, node.tables, wanted, cotangent)
        return node.is_taken
