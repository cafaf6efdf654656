"""Named tables across the devices of a mesh axis."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from ops_core import _checks as check
from ops_core._distributed.placement import Place
from ops_core._ops.embedding.hashing import words_on_host
from ops_core._ops.embedding.optimizers import Optimizer, State
from ops_core._ops.embedding.schema import Schema
from ops_jax._backend import narrowed
from ops_jax._dispatch.sharding import sharded_as
from ops_jax.distributed import Sharding
from ops_jax.nn._layouts import FixedLayout, stack_names
from ops_jax.nn._tables import Init, WithSchema, initializers
from ops_jax.nn._trained import Table, Trained, check_optimizer

_OP, _WHOLE = "ShardedEmbeddingTables", PartitionSpec()


class ShardedEmbeddingTables(Trained, WithSchema):
    """`EmbeddingTables`, of which each device along `axis` of `mesh` holds a part.

    `placement` and `pair_capacity` are those of `distributed.Sharding`. `init` draws a device's
    part of a table. The variables hold the stacks, which depend on the devices and the placement,
    so their state is refused by a module that has others. `checkpoint()` loads into any.
    """

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        optimizer: Optimizer | None = None,
        *,
        mesh: jax.sharding.Mesh,
        axis: str,
        placement: str | Mapping[str, str | int] = "rows",
        features: Mapping[str, str] | None = None,
        reduce: str | Mapping[str, str] = "sum",
        dtype: Any = "float32",
        out_of_range: str = "raise",
        hashed: bool | Mapping[str, bool] = False,
        pair_capacity: int | None = None,
        init: Init | Mapping[str, Init] | None = None,
        schedule: Callable[[jax.Array], Any] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        check_optimizer(_OP, optimizer, schedule)
        self.mesh, self.axis = mesh, check.choice(_OP, "axis", axis, mesh.axis_names)
        self.sharding = sharding = Sharding(
            tables,
            mesh.shape[axis],
            placement=placement,
            features=features,
            reduce=reduce,
            dtype=dtype,
            out_of_range=out_of_range,
            hashed=hashed,
            pair_capacity=pair_capacity,
        )

        def start(key: jax.Array, number: jax.Array) -> Any:
            stacks = [jnp.zeros(stack[:2], stack.dtype) for stack in sharding.stacks]
            key = jax.random.fold_in(key, number[0])
            for i, initializer in enumerate(initializers(sharding._schema, init)):
                place, stack = self._places[i], stacks[self._places[i].stack]
                part = initializer(
                    jax.random.fold_in(key, i), (place.share, stack.shape[1]), stack.dtype
                )
                stacks[place.stack] = self._with_part(place, stack, part, number[0])
            return stacks

        # With `axis_index` and an `init` that ignores its key, XLA fails for lack of an operand.
        numbers = self._spread("devices", np.arange(mesh.shape[axis]))
        on_devices = self._on_devices(start, (_WHOLE, self._split), self._split)
        stacks = jax.jit(on_devices)(rngs.params(), numbers)
        names = self._layouts = stack_names(sharding._placement)
        if optimizer is not None:
            # Saved states of 0.2.0 have these stacks by number, so the names stand beside them.
            marks = {name: Table(self._on_every_device(np.int32(0))) for name in names}
            self.layout, names = nnx.data(FixedLayout(marks)), tuple(map(str, range(len(names))))
        super().__init__(optimizer, schedule, names, stacks)
        self.tables = nnx.data(FixedLayout(self.tables))
        for key, name in zip(names, self._layouts):
            self.tables[key].set_metadata(layout=name)

    def __call__(self, indices: Any, offsets: Any, weights: Any = None) -> jax.Array:
        """Takes a batch for each of the `P` devices, as `indices [P, N]` and `offsets [P, ...]`.

        It gives their `embedding.lookup`s one after another, in float32 or wider.
        """

        def look_up(stacks: Any, batch: Any) -> Any:
            indices, offsets, weights = jax.tree.map(lambda x: x[0], batch)
            routed = self.sharding.route(indices, offsets, weights=weights, group=self.axis)
            # After bad data on any device, all bags are emptied so that no row gets a gradient.
            routed = routed._replace(offsets=jnp.where(routed.is_bad, 0, routed.offsets))
            return self.sharding.lookup(stacks, routed, group=self.axis)

        count = self.mesh.shape[self.axis]
        batch = {"indices": indices, "offsets": offsets, "weights": weights}
        for name, x in batch.items():
            ranks = (2, 3) if name == "indices" and self._schema.hashed else (2,)
            if x is not None and (x.ndim not in ranks or len(x) != count):
                raise ValueError(
                    check.wrong(_OP, name, f"have a row for each of {count} devices", x.shape)
                )
        run = self._on_devices(look_up, self._split, self._split)
        spread = [x if x is None else self._spread(name, x) for name, x in batch.items()]
        return run(self._tables_to_read(), spread)

    def checkpoint(self) -> dict[str, Any]:
        """The variables of `EmbeddingTables`, as a dict of arrays that are split by rows.

        Each is padded to a multiple of the number of devices, and "rows" has its true height.
        """
        schema = self._schema
        heights = {name: rows for name, (rows, _) in zip(schema.names, schema.shapes)}
        saved: dict[str, Any] = {"rows": heights}
        if self.optimizer is not None:
            saved["step"] = self.step.get_value()
        for kind in self._kinds:
            if stacks := self._arrays(getattr(self, kind)):
                saved[kind] = {
                    name: self._compiled(self._unstacked, place)(stacks[place.stack])
                    for name, place in zip(schema.names, self._places)
                }
        return saved

    def restore(self, checkpoint: Mapping[str, Any]) -> None:
        """Loads a `checkpoint()` from any mesh and placement, or the state of `EmbeddingTables`."""
        schema, count = self._schema, self.mesh.shape[self.axis]
        kinds = {kind: list(self._arrays(getattr(self, kind))) for kind in self._kinds}
        tables = list(zip(schema.names, schema.shapes, self._places))
        for kind, stacks in kinds.items():
            expected = {
                name: (rows, *stacks[at.stack].shape[1:])
                for name, (rows, _), at in tables
                if stacks
            }
            found = {
                name: (int(checkpoint.get("rows", {}).get(name, len(x))), *x.shape[1:])
                for name, x in checkpoint.get(kind, {}).items()
            }
            if found != expected:
                raise ValueError(check.wrong(_OP, kind, f"have the shapes {expected}", found))
        for kind, stacks in kinds.items():
            for name, (rows, _), place in tables if stacks else []:
                x, padded = checkpoint[kind][name], -(-rows // count) * count
                if len(x) != padded:
                    x = np.pad(np.asarray(x)[:rows], [(0, padded - rows), *[(0, 0)] * (x.ndim - 1)])
                x = jax.device_put(x, NamedSharding(self.mesh, self._split))
                stack = stacks[place.stack]
                stacks[place.stack] = self._compiled(self._stacked, place, 0)(stack, x)
            self._set(getattr(self, kind), stacks)
        if self.optimizer is not None:
            self.step.set_value(self._on_every_device(checkpoint["step"]))

    def _arrays(self, variables: Any) -> tuple[jax.Array, ...]:
        # `nnx.merge` pairs variables by position and not by key, but it keeps their metadata.
        for key, name in zip(self._names, self._layouts):
            if (found := self.tables[key].get_metadata("layout", name)) != name:
                expected = f"be {name}, or come through `checkpoint()` and `restore()`"
                raise ValueError(check.wrong(_OP, "the state", expected, found))
        return super()._arrays(variables)

    def _first_state(self, optimizer: Optimizer, tables: Sequence[jax.Array]) -> State:
        state = super()._first_state(optimizer, tables)
        return state._replace(step=self._on_every_device(state.step))

    def _on_every_device(self, x: Any) -> jax.Array:
        return jax.device_put(x, NamedSharding(self.mesh, _WHOLE))

    @property
    def _schema(self) -> Schema:  # type: ignore[override]
        return self.sharding._schema

    @property
    def _kinds(self) -> tuple[str, ...]:
        return ("tables",) if self.optimizer is None else ("tables", "means", "squares")

    @property
    def _split(self) -> PartitionSpec:
        return PartitionSpec(self.axis)

    @property
    def _places(self) -> list[Place]:
        return self.sharding._placement.places

    def _on_devices(self, f: Callable[..., Any], ins: Any, outs: Any) -> Callable[..., Any]:
        return jax.shard_map(f, mesh=self.mesh, in_specs=ins, out_specs=outs)

    def _compiled(self, f: Callable[..., Any], place: Place, *donated: int) -> Callable[..., Any]:
        """Compiles `f` for one table, so that no device holds two tables that belong to others."""
        on_devices = self._on_devices(partial(f, place), self._split, self._split)
        return jax.jit(on_devices, donate_argnums=donated)

    def _spread(self, name: str, x: Any) -> jax.Array:
        if isinstance(x, np.ndarray):  # Without x64, `device_put` would cut ids in silence.
            is_raw = name == "indices" and self._schema.hashed and x.dtype.kind in "iu"
            if is_raw and x.ndim == 2 and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
                x = words_on_host(x)
            x = narrowed(_OP, name, x)
        if isinstance(x, jax.core.Tracer):
            return sharded_as(x, NamedSharding(self.mesh.abstract_mesh, self._split))
        return jax.device_put(x, NamedSharding(self.mesh, self._split))

    def _with_part(self, place: Place, stack: jax.Array, part: jax.Array, device: Any) -> jax.Array:
        rows = slice(place.start, place.start + place.share)
        is_here = place.is_split | (device == place.owner)
        return stack.at[rows].set(jnp.where(is_here, part.astype(stack.dtype), stack[rows]))

    def _stacked(self, place: Place, stack: jax.Array, x: jax.Array) -> jax.Array:
        part = x if place.is_split else lax.all_gather(x, self.axis, tiled=True)[: place.share]
        return self._with_part(place, stack, part, lax.axis_index(self.axis))

    def _unstacked(self, place: Place, stack: jax.Array) -> jax.Array:
        part, count = stack[place.start : place.start + place.share], self.mesh.shape[self.axis]
        if place.is_split:
            return part
        padded = jnp.pad(part, [(0, -len(part) % count), *[(0, 0)] * (part.ndim - 1)])
        blocks = padded.reshape(count, len(padded) // count, *part.shape[1:])
        return lax.all_to_all(blocks, self.axis, 0, 0)[place.owner]
