"""A *term* is one lookup's part of the tables' gradients, stored as its batch and its cotangent."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from ops_core._declaration import Spec
from ops_core._ops.embedding.merging import merged
from ops_core._ops.jagged.selection import jagged_select
from ops_core._primitives.embedding.bags import Bags, joined
from ops_core._primitives.embedding.gradients import table_gradients
from ops_core._primitives.embedding.lookup import sums_in, widths_of
from ops_core._primitives.embedding.squares import gradient_squares
from ops_jax._backend import JAX
from ops_jax._dispatch.table_gradients import Lookup

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Term:
    indices: Any
    offsets: Any
    weights: Any
    cotangent: Any
    params: tuple[Any, ...] = field(metadata=_STATIC)  # The other fields of its `Bags`.
    tables: tuple[Spec, ...] = field(metadata=_STATIC)
    # For each table, its number among the leaves of the parameters, or None if it takes no part.
    leaves: tuple[int | None, ...] = field(default=(), metadata=_STATIC)
    # If the tables are split by rows over this axis, each device has a batch for its own rows. The
    # arrays above then hold those end to end, and `tables` are one device's parts.
    mesh: Any = field(default=None, metadata=_STATIC)
    axis: Any = field(default=None, metadata=_STATIC)

    @staticmethod
    def of(lookup: Lookup, arrays: Sequence[Any]) -> Term | None:
        """Builds a term, or returns None if each element of a `vmap` has separate tables."""
        if any(math.prod(lookup.tables[i].shape[:-2]) != 1 for i in lookup.wanted):
            return None
        call = lookup.call(arrays)
        bags, cotangent = Bags.of(call), JAX.cast(arrays[-1], sums_in(call.dtype))
        if cotangent.ndim > 2:
            bags, cotangent = _as_one_batch(bags, cotangent)
        pairs = zip(call.tables, widths_of(call.tables, call.bits))
        tables = tuple(Spec((x.shape[-2], width), x.dtype) for x, width in pairs)
        return Term(*bags[:3], cotangent, bags.params(), tables)

    @property
    def bags(self) -> Bags:
        return Bags(self.indices, self.offsets, self.weights, *self.params)

    def on_devices(self, f: Callable[..., Any], *arrays: Any, shared: Sequence[Any] = ()) -> Any:
        """Runs `f(*arrays, *shared)` by device, with `arrays` and results sharded like tables."""
        if self.mesh is None:
            return f(*arrays, *shared)
        split = PartitionSpec(self.axis)
        specs = (*[split] * len(arrays), *[PartitionSpec()] * len(shared))
        run = jax.shard_map(
            f, mesh=self.mesh, in_specs=specs, out_specs=split, axis_names={self.axis}
        )
        return run(*arrays, *shared)

    def dense_gradients(self, numbers: Sequence[int]) -> list[Any]:
        """The dense gradients of the tables with these numbers."""

        def dense(term: Term) -> list[Any]:
            wanted, widths = (
                {f"tables[{i}]": () for i in numbers},
                [x.shape[1] for x in term.tables],
            )
            found = table_gradients(JAX, term.bags, term.tables, widths, term.cotangent, wanted)
            return [found[i] for i in numbers]

        return self.on_devices(dense, self)


@jax.custom_jvp
def squared_norm(term: Term) -> Any:
    """The sum of the squares of the gradients that a term gives its tables."""

    def squares(term: Term) -> Any:
        return gradient_squares(JAX, term.bags, [x.shape for x in term.tables], term.cotangent)

    return term.on_devices(squares, term).sum()


@squared_norm.defjvp
def _(primals: Any, tangents: Any) -> Any:
    # The kernel has no derivative, so that costs a pass over the tables.
    def of_dense(term: Term) -> Any:
        return sum(jnp.square(x).sum() for x in term.dense_gradients(range(len(term.tables))))

    return jax.jvp(of_dense, primals, tangents)


def _as_one_batch(bags: Bags, cotangent: Any) -> tuple[Bags, Any]:
    """Joins the elements of a `vmap`, and orders their bags by feature."""
    batch = jnp.broadcast_shapes(cotangent.shape[:-2], *(x.shape[:-1] for x in bags[:2]))
    count, capacity, bounds = math.prod(batch), bags.indices.shape[-1], bags.offsets.shape[-1]

    def end_to_end(x: Any, rank: int) -> Any:
        element_shape = x.shape[-rank:]
        return jnp.broadcast_to(x, (*batch, *element_shape)).reshape(
            count * element_shape[0], *element_shape[1:]
        )

    # In the joined offsets, each element's slack is one more bag, which is not selected.
    offsets = end_to_end(bags.offsets, 1) + jnp.repeat(jnp.arange(count) * capacity, bounds)
    numbers = jnp.arange(count * bounds).reshape(count, bounds)[:, :-1]
    picks = numbers.reshape(count, len(bags.tables()), bags.batch_size()).swapaxes(0, 1).ravel()

    def picked(x: Any, rank: int) -> tuple[Any, Any]:
        return jagged_select(JAX, end_to_end(x, rank), offsets, picks, capacity=count * capacity)

    indices, new_offsets = picked(bags.indices, 1)
    weights = None if bags.weights is None else picked(bags.weights, 1)[0]
    cotangent = end_to_end(cotangent, 2) if bags.pools() else picked(cotangent, 2)[0]
    return bags.with_(indices=indices, offsets=new_offsets, weights=weights), cotangent


def without(terms: Sequence[Term], is_dropped: Callable[[int], bool]) -> list[Term]:
    """Removes from the terms their contributions to the leaves that `is_dropped` accepts."""
    kept = [
        replace(term, leaves=tuple(None if i is None or is_dropped(i) else i for i in term.leaves))
        for term in terms
    ]
    return [term for term in kept if any(i is not None for i in term.leaves)]


def disjoint(terms: Sequence[Term]) -> list[Term]:
    """Merges the terms that share a leaf. Tables that are no leaf are replaced by empty ones."""
    groups: list[tuple[set[int], list[Term]]] = []
    for term in terms:
        leaves, members = {i for i in term.leaves if i is not None}, [term]
        for other in [group for group in groups if group[0] & leaves]:
            groups = [group for group in groups if group is not other]
            leaves, members = leaves | other[0], other[1] + members
        groups.append((leaves, members))
    return [_merged(members) for _, members in groups]


def _merged(terms: Sequence[Term]) -> Term:
    # Tables are keyed by their leaf number. Features of tables without a leaf read an empty table
    # of the same width.
    tables: dict[Any, Spec] = {}
    features = []
    for term in terms:
        keys = [(x.shape[1],) if i is None else i for i, x in zip(term.leaves, term.tables)]
        for key, x in zip(keys, term.tables):
            tables.setdefault(key, x if isinstance(key, int) else Spec((0, *key), "float32"))
        features.append(joined([list(tables).index(keys[table]) for table in term.bags.tables()]))
    leaves = tuple(key if isinstance(key, int) else None for key in tables)
    widths = [x.shape[1] for x in tables.values()]

    def merge(terms: Sequence[Term]) -> Term:
        uses = [
            (
                x.bags.with_(features=term_features, ignores=x.bags.ignores or None in leaves),
                x.cotangent,
            )
            for x, term_features in zip(terms, features)
        ]
        bags, cotangent = merged(JAX, uses, widths)
        arrays, first = (*bags[:3], cotangent), terms[0]
        return Term(*arrays, bags.params(), tuple(tables.values()), leaves, first.mesh, first.axis)

    return terms[0].on_devices(merge, list(terms))
