"""How rows are assigned to segments, as segment primitives are told it."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from ops_core._backend import Tensor
from ops_core._primitive import Node, Param

# Of ids out of range, "ids" takes all as slack, "padded" only -1, and "strict" none.
Kind: TypeAlias = Literal["offsets", "ids", "padded", "strict"]

KEY_PARAMS = {"keys": Param.TEXT, "keys_name": Param.TEXT}


class Keys(NamedTuple):
    array: Tensor
    kind: Kind
    name: str  # For messages, as in "scatter: index".

    def params(self, role: str = "keys") -> dict[str, str]:
        return {role: self.kind, f"{role}_name": self.name}


def keys_of(node: Node, position: int, role: str = "keys") -> Keys:
    return Keys(node.operands[position], node.params[role], node.params[f"{role}_name"])
