"""Ids that were sorted and checked once. Pickles and saved programs name these two types."""

from __future__ import annotations

from typing import Any, NamedTuple

from ops_core import _checks as check
from ops_core._arrays import as_matrix, with_rows_like
from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._grouping import Grouping, Kind
from ops_core._primitives.prepared import unsorted


class Segments(NamedTuple):
    """What `prepare_segments` returns: a pytree of arrays, none of which may be changed.

    `ids` is a copy of the ids, and `order` and `offsets` are `group_by`'s results. `outside` holds
    the first row whose id is out of range, and the first where that is not -1; or -1 for none.
    The padding of `Edges` does not count.
    """

    ids: Tensor
    order: Tensor
    offsets: Tensor
    outside: Tensor

    @property
    def num_segments(self) -> Size:
        """The number that it was prepared for."""
        return self.offsets.shape[-1] - 1

    def to(self, device: Any, non_blocking: bool = False) -> Segments:
        """A copy on a torch device. In JAX, use `jax.device_put`."""
        return Segments(*[x.to(device=device, non_blocking=non_blocking) for x in self])


class Edges(NamedTuple):
    """What `prepare_edges` returns: a pytree of arrays, none of which may be changed.

    `sources` and `targets` are `Segments`, in both of which a padding edge has the id -1. The other
    fields are for the kernels.
    """

    sources: Segments
    targets: Segments
    # For the edges sorted by this end: the other end of each, and each node's degree.
    by_source: tuple[Tensor, ...]
    by_target: tuple[Tensor, ...]
    # Empty, or one array of 2N rows: the weights sorted by target, and then sorted by source.
    sorted_weights: tuple[Tensor, ...]

    def to(self, device: Any, non_blocking: bool = False) -> Edges:
        """A copy on a torch device. In JAX, use `jax.device_put`."""
        rest = [
            tuple([x.to(device=device, non_blocking=non_blocking) for x in arrays])
            for arrays in self[2:]
        ]
        for kept, moved in zip(self.sorted_weights, rest[2]):
            # The copy is no longer linked to the caller's weights, so it takes their current
            # values.
            if moved is not kept and hasattr(kept, "original"):
                count = self.targets.order.shape[0]
                moved[:count].copy_(kept.original[self.targets.order], non_blocking)
                moved[count:].copy_(kept.original[self.sources.order], non_blocking)
        ends = self.sources.to(device, non_blocking), self.targets.to(device, non_blocking)
        return Edges(*ends, *rest)


def _grouping(xp: AnyBackend, op: str, name: str, kind: Kind, *arrays: Any) -> Grouping:
    ids, *prepared = [check.array(xp, op, name, x, check.INDICES, 1) for x in arrays]
    return Grouping(ids, kind, f"{op}: {name}", tuple(prepared))


def checked_ids(xp: AnyBackend, op: str, name: str, value: Any, kind: Kind) -> Grouping:
    """Checks an argument that is either 1-D ids or `Segments`."""
    if isinstance(value, Segments):
        return _grouping(xp, op, name, kind, *value)
    return Grouping(check.index(xp, op, name, value), kind, f"{op}: {name}")


def checked_ends(xp: AnyBackend, op: str, edges: Any) -> list[Grouping]:
    """The source and target groupings of `Edges`, whose bad ids were reported at preparation."""
    if not isinstance(edges, Edges):
        raise TypeError(check.wrong(op, "edges", "come from prepare_edges", type(edges).__name__))
    return [
        _grouping(xp, op, "edges", "ids", end.ids, end.order, end.offsets, *more)
        for end, more in ((edges.sources, edges.by_source), (edges.targets, edges.by_target))
    ]


def kept_weights(op: str, edges: Edges, weights: Any) -> Tensor | None:
    """The sorted weights that `edges` keep, if any. They stand for the op's argument `weights`."""
    if not edges.sorted_weights:
        return None
    check_left_out(op, "edges were prepared with weights", weights=weights)
    return edges.sorted_weights[0]


def weights_by_edge(
    xp: AnyBackend, op: str, sorted_weights: Any, source: Grouping, target: Grouping
) -> Tensor:
    """The float weights that edges keep, in the original order of the edges."""
    x = check.rows(xp, op, "weights", sorted_weights, check.FLOATS)
    return with_rows_like(unsorted(xp, as_matrix(x), target.prepared[0], source.prepared[0]), x)


def check_left_out(op: str, reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(check.wrong(op, name, f"be left out, as the {reason}", "a value"))


def id_count(xp: AnyBackend, op: str, name: str, value: Any, ids: Grouping) -> Size:
    """The number of segments: the argument `name`, that of prepared ids, or `max(ids) + 1`."""
    if not ids.prepared:
        return check.id_count(xp, op, name, value, ids.array)
    if value is not None and not xp.holds(
        check.size(xp, op, name, value) == ids.prepared_segments()
    ):
        expected = f"be left out, or the {ids.prepared_segments()} that the ids were prepared with"
        raise ValueError(check.wrong(op, name, expected, value))
    return ids.prepared_segments()


def check_table(xp: AnyBackend, op: str, name: str, rows: Size, ids: Grouping) -> None:
    """Checks that the argument `name` has as many `rows` as `ids` were prepared for."""
    if ids.prepared and not xp.holds(rows == ids.prepared_segments()):
        expected = f"have the {ids.prepared_segments()} entries that the ids were prepared for"
        raise ValueError(check.wrong(op, name, expected, rows))
