"""A lookup of each rank's batch in sharded tables, with every table on its cheaper route.

The ranks first exchange a header, with their verdicts on their batches and the sizes of those. So
all raise for one's bad data, and all choose the same routes. Then the ids of all routes go out in
one message, and each route brings its rows back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ops_core._ops.embedding.arguments import with_batch
from ops_core._ops.embedding.schema import Schema
from ops_core._primitives.embedding import lookup as kernels
from ops_core._primitives.embedding.bags import Bags
from ops_core._primitives.regroup import REGROUP
from ops_torch._backend import TORCH
from ops_torch._dispatch.errors import check_errors
from ops_torch._dispatch.launch import DTYPE_NAMES
from ops_torch._tables.lookup import look_up, lookup_params
from ops_torch._tables.sharded_messages import Peers, send_sizes, send_vectors
from ops_torch._tables.sharded_routes import Batch, Fetched, Pooled, Step
from ops_torch._tables.sharded_rows import RowLayout, ShardedRows, local_parts
from ops_torch._tables.stepper import Stepper

# Fetching takes a sort, a second lookup and more messages. On a CPU, that takes about as long as it
# does to send this many more numbers: for each id, and on each rank for the tables of a width.
_COST_OF_AN_ID, _COST_OF_A_WIDTH = 16, 2**19


class _Header(NamedTuple):
    """A row for each rank."""

    sizes: list[int]
    counts: Any  # `[ranks, features]`, of ids.


class _Plan(NamedTuple):
    routes: list[Pooled | Fetched]
    columns: tuple[Any, ...] | None  # The key of `_columns`, unless one block is the result.


def _columns(
    widths: tuple[int, ...], blocks: tuple[tuple[int, ...], ...]
) -> list[tuple[Sequence[Any], tuple[int, ...]]]:
    """The operands of `regroup`, from the result's columns to those of the blocks."""
    firsts, moves = [0, *accumulate(widths)], []
    for number, features in enumerate(blocks):
        starts = accumulate([widths[i] for i in features], initial=0)
        moves += [[0, number, firsts[i], start, widths[i], 0] for i, start in zip(features, starts)]
    totals = [sum([widths[i] for i in features]) for features in blocks]
    return [(moves, (len(moves), 6)), (firsts[-1:], (1,)), (totals, (len(totals),))]


def _plan(
    schema: Schema, layouts: Sequence[RowLayout], peers: Peers, fetches: tuple[bool, ...]
) -> _Plan:
    by_width: dict[int | None, list[int]] = {}
    for feature, table in enumerate(schema.features):
        by_width.setdefault(schema.width_of(feature) if fetches[table] else None, []).append(
            feature
        )
    routes = [
        (Pooled if width is None else Fetched)(schema, layouts, peers, features)
        for width, features in by_width.items()
    ]
    if len(routes) == 1 and None not in by_width:
        return _Plan(routes, None)
    blocks = tuple(tuple(features) for route in routes for features in route.columns)
    return _Plan(routes, (tuple(map(schema.width_of, range(len(schema.features)))), blocks))


class ShardedLookup:
    """It learns where the rows lie from the tables of a call, and so holds nothing to be saved."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self._layouts = schema, list[RowLayout]()
        self._params = lookup_params(schema.op, schema.widths, **schema.options())

    def __call__(
        self, tables: Sequence[Any], stepper: Stepper | None, batch_of: Callable[[], Any]
    ) -> Tensor:
        """`batch_of` gives the ids, offsets and weights. If it raises on any rank, all do."""
        schema = self._schema
        if not all(isinstance(x, ShardedRows) for x in tables):
            raise TypeError(f"{schema.op}: a table was replaced by a tensor that is not sharded")
        self._follow([x.row_layout for x in tables], tables[0].device)
        if stepper is not None and not stepper.learns(tables):
            tables, stepper = stepper.frozen(tables), None
        dtype = torch.float64 if torch.float64 in [x.dtype for x in tables] else torch.float32
        try:
            batch, slack = self._checked(dtype, *batch_of())
        except Exception as error:
            self._agreed(None, str(error) or repr(error))
            raise
        header = self._agreed(batch)
        plan = self._plan_for(self._fetches(header))

        # The weights' gradient comes from the same cotangent as the tables', and is not scaled.
        is_scaled_late = batch.weights is not None and batch.weights[0].requires_grad
        parts = local_parts(tables, set(schema.features), scales=is_scaled_late)
        scale = 1 if is_scaled_late else self._layouts[0].gradient_scale
        serve = partial(look_up, parts, stepper=stepper, are_shards=True)
        blocks = self._answers(plan, batch, header, Step(header.sizes, serve, dtype, scale))
        if plan.columns is not None:
            return self._assembled(plan.columns, blocks)
        is_padded = schema.reduce == "none" and any(slack)
        return torch.nn.functional.pad(blocks[0], (0, 0, *slack)) if is_padded else blocks[0]

    def _follow(self, layouts: list[RowLayout], device: torch.device) -> None:
        schema, first = self._schema, layouts[0]
        ranks = first.ranks()
        if ranks.rank() != first.rank:
            raise ValueError(
                f"{schema.op}: rank {ranks.rank()} has the rows that rank {first.rank} saved"
            )
        if layouts == self._layouts and device == self._hollow[0].device:
            return
        if any((len(x.bounds) - 1, *x[1:]) != (ranks.size, *first[1:]) for x in layouts):
            raise ValueError(f"{schema.op}: expected all tables to be sharded over the same ranks")
        self._layouts, self._peers = layouts, first.peers
        self._hollow: list[Tensor] = [torch.empty(x, 0, device=device) for x in schema.heights]
        self._plan_for = lru_cache(32)(partial(_plan, schema, layouts, self._peers))
        holders = [len(x.holders) for x in layouts]
        self._answers_per_example = np.bincount(schema.features, minlength=len(layouts)) * holders

    def _checked(
        self, dtype: torch.dtype, indices: Any, offsets: Any, weights: Any
    ) -> tuple[Batch, tuple[int, int]]:
        """The batch, whose ids are rows or -1, and the slack before and after it."""
        bags = with_batch(TORCH, Bags(None, None, None, *self._params), indices, offsets, weights)
        ids, offsets, count = bags.indices, bags.offsets, len(self._schema.features)
        weights = None if bags.weights is None else bags.weights.to(dtype)
        with torch.no_grad():  # In tables without columns, the kernel only checks the batch.
            kernels.lookup(TORCH, bags.with_(weights=weights), self._hollow, "", DTYPE_NAMES[dtype])
        if ids.is_cuda:
            check_errors()
        size = bags.batch_size()
        starts = offsets[::size].tolist() if size else [offsets.item()] * (count + 1)
        cuts = [b - a for a, b in pairwise([0, *starts, len(ids)])]
        by_feature: Sequence[Tensor] = ids.split(cuts)[1:-1]
        if bags.ignores:
            heights = [self._schema.shapes[table][0] for table in self._schema.features]
            by_feature = [
                x.where((x >= 0) & (x.long() < height), -1)
                for x, height in zip(by_feature, heights)
            ]
        lengths = offsets.diff().view(count, size).unbind()
        columns = None if weights is None else weights[:, None].split(cuts)[1:-1]
        return Batch(by_feature, lengths, columns), (cuts[0], cuts[-1])

    def _agreed(self, batch: Batch | None, refusal: str = "") -> _Header:
        """Exchanges the headers. It raises for another rank's refusal, and not for this one's."""
        op, peers, text = self._schema.op, self._peers, refusal.encode(errors="replace")
        own = [len(text), 0, 0] + [0] * len(self._schema.features)
        if batch is not None:
            learns = batch.weights and batch.weights[0].requires_grad and torch.is_grad_enabled()
            kind = 0 if batch.weights is None else 2 if learns else 1
            own = [0, kind, batch.lengths[0].shape[0], *[x.shape[0] for x in batch.ids]]
        rows = peers.gathered(own, device := self._hollow[0].device)
        if len(at_fault := rows[:, 0].nonzero()[0]) > 0:
            rank = int(at_fault[0])
            codes = list(text) if rank == peers.rank else [0] * int(rows[rank, 0])
            words = bytes(peers.gathered(codes, device)[rank].tolist()).decode()
            if batch is not None:
                raise ValueError(f"{words}, on rank {rank}")
        elif (rows[:, 1] != rows[0, 1]).any():
            raise ValueError(
                f"{op}: expected weights on every rank or on none, which all require a gradient "
                "or none does"
            )
        rows = rows[peers.order]
        return _Header(rows[:, 2].tolist(), rows[:, 3:])

    def _fetches(self, header: _Header) -> tuple[bool, ...]:
        """Whether each table takes the fetched route. Its distinct ids are bounded, not counted."""
        schema, ranks = self._schema, self._peers.count
        if schema.reduce == "none":
            return (True,) * len(schema.names)
        ids = np.zeros((len(schema.names), ranks), np.int64)
        np.add.at(ids, list(schema.features), header.counts.T)
        fetched = np.minimum(ids, np.array(schema.heights)[:, None]).sum(1)
        pooled, widths = self._answers_per_example * sum(header.sizes), np.array(schema.widths)
        savings = np.maximum((pooled - fetched) * widths - _COST_OF_AN_ID * ids.sum(1), 0)
        least = _COST_OF_A_WIDTH * ranks
        pays = {width: savings[widths == width].sum() >= least for width in set(schema.widths)}
        return tuple([x > 0 and pays[width] for x, width in zip(savings.tolist(), schema.widths)])

    def _answers(self, plan: _Plan, batch: Batch, header: _Header, step: Step) -> list[Tensor]:
        requests = [route.ask(batch, step.dtype) for route in plan.routes]
        vectors = [list(chain(*each)) for each in zip(*[x.vectors for x in requests])]
        sizes = plan.routes[0].known_sizes(*header) if len(requests) == 1 else None
        is_narrow = max(*self._schema.heights, header.counts.sum()) < 2**31
        got = send_vectors(
            self._peers,
            vectors,
            sizes or send_sizes(self._peers, vectors),
            torch.int32 if is_narrow else torch.int64,
        )
        by_sender, blocks = list(map(iter, got)), list[Tensor]()
        for route, request in zip(plan.routes, requests):
            own = [list(islice(each, len(request.vectors[-1]))) for each in by_sender]
            blocks += route.answer(step, request.kept, own)
        return blocks

    def _assembled(self, columns: tuple[Any, ...], blocks: list[Tensor]) -> Tensor:
        """Puts the blocks' columns in the order of the features, and adds up partial sums."""
        names = "permutes", "in_shapes", "out_shapes"
        moves = dict(zip(names, TORCH.constants(_columns, columns, blocks[0])))
        widths, op = (sum(columns[0]),), self._schema.op
        return TORCH.bind(REGROUP, **moves, sources=blocks, widths=widths, transposed=True, op=op)[
            0
        ]
