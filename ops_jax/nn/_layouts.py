"""Puts the layout of sharded tables into the keys of their state.

States of two layouts can have the same shapes, and one would then load as the other with its rows
mixed up. Flax and Orbax have no hook to check a state, but can be made to refuse an unknown key.
"""

from __future__ import annotations

import hashlib
from typing import Any

import jax

from ops_core._distributed.placement import Placement


def stack_names(placement: Placement) -> tuple[str, ...]:
    """A name for each stack, which differs if any row lies elsewhere."""
    devices = placement.devices
    pieces = [(device, *x) for device in range(devices) for x in placement.pieces(device)]
    digest = hashlib.sha256(repr(sorted(pieces)).encode()).hexdigest()[:8]
    stacks = range(len(placement.stacks))
    return tuple(f"stack_{i}_of_placement_{digest}_on_{devices}_devices" for i in stacks)


@jax.tree_util.register_pytree_with_keys_class
class FixedLayout(dict[str, Any]):
    """Variables by name. `nnx.update` refuses an unknown key here, and adds it to a plain dict."""

    def tree_flatten_with_keys(self) -> tuple[list[Any], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], variables: Any) -> FixedLayout:
        return cls(zip(names, variables))
