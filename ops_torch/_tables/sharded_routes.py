"""The two routes by which a sharded table serves another rank's batch.

On the *pooled* route a rank sends its bags, and gets a row back for each. On the *fetched* route it
sends its distinct ids, gets their rows back, and pools those itself. Either way the holder does an
ordinary lookup, so its gradient costs the rows that were read.

A rank that holds none of a route's tables still looks up no ids in one of them. All ranks then
have the same autograd graph, and so make the same collective calls in the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ops_core._grouping import Grouping
from ops_core._ops.embedding.schema import Schema
from ops_core._primitives.embedding.bags import Bags, Uses
from ops_core._primitives.fbgemm import BLOCK_BUCKETIZE
from ops_core._primitives.shared.sparse import renumbered
from ops_torch._backend import TORCH
from ops_torch._tables.lookup import look_up, lookup_params
from ops_torch._tables.sharded_messages import Message, Peers, send_vectors
from ops_torch._tables.sharded_rows import RowLayout


class Batch(NamedTuple):
    """A checked batch without slack, as an array of each kind for each feature.

    The weights are columns. The gradient of `torch.cat` for an empty vector is a constant, so a
    rank without ids would miss the collective calls of a second derivative.
    """

    ids: Sequence[Tensor]
    lengths: Sequence[Tensor]
    weights: Sequence[Tensor] | None

    def joined(self, features: Sequence[int]) -> tuple[Tensor, Tensor, Tensor | None]:
        """The ids, offsets and weights of some features."""
        ids, lengths = (torch.cat([x[i] for i in features]) for x in (self.ids, self.lengths))
        weights = self.weights and torch.cat([self.weights[i] for i in features]).flatten()
        return ids, pad(lengths.cumsum(0), (1, 0)), weights  # type: ignore[return-value]

    def by_id(self, features: Sequence[int], values: Sequence[int]) -> Tensor:
        """Gives each id of those features its feature's value."""
        numbers = self.ids[0].new_tensor(values, dtype=torch.int64).unbind()
        return torch.cat([x.expand_as(self.ids[i]) for i, x in zip(features, numbers)])


class Step(NamedTuple):
    """What the routes of one lookup share."""

    sizes: list[int]  # Each rank's batch size.
    look_up: Callable[..., Tensor]  # In this rank's rows, by `(params, ids, offsets, weights)`.
    dtype: torch.dtype
    gradient_scale: float


class Request(NamedTuple):
    """The integer vectors for each rank, and what a route keeps until its answer comes."""

    vectors: list[list[Tensor]]
    kept: Any


def _by_column(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    return torch.cat(list(chain(*zip(*rows))))


class Pooled:
    """`columns` lists the features in each block of the answer, which has a block for each rank.

    The rows of a table that is split give partial sums, which the caller adds up.
    """

    def __init__(
        self, schema: Schema, layouts: Sequence[RowLayout], peers: Peers, features: list[int]
    ) -> None:
        self._schema, self._peers = schema, peers
        holders = {i: layouts[schema.features[i]].holders or [0] for i in features}
        self._split = [i for i in features if len(holders[i]) > 1]
        self._shares = [layouts[schema.features[i]].bounds[1] for i in self._split]
        self.columns = [[i for i in features if rank in holders[i]] for rank in peers.order]
        self._widths = [sum(map(schema.width_of, each)) for each in self.columns]
        # `ask` appends to the batch each rank's part of the split features, and then empty bags.
        count, places = len(schema.features), {i: place for place, i in enumerate(self._split)}
        self._picks = [
            [count + rank * len(places) + places[i] if i in places else i for i in each] or [-1]
            for rank, each in zip(peers.order, self.columns)
        ]
        served = self.columns[-1] or features[:1]
        self._params = lookup_params(
            schema.op,
            schema.widths,
            features=[schema.features[i] for i in served],
            reduce=["sum" if i in places else schema.reduce_of(i) for i in served],
        )

    def known_sizes(self, sizes: list[int], counts: Any) -> list[list[int]] | None:
        """The sizes of the vectors to come, if they follow from the ranks' counts of ids."""
        if self._split:
            return None
        served = self.columns[-1]
        return [
            [size] * max(len(served), 1) + (row[served].tolist() or [0])
            for size, row in zip(sizes, counts)
        ]

    def ask(self, batch: Batch, dtype: torch.dtype) -> Request:
        ids, lengths, weights = list(batch.ids), list(batch.lengths), batch.weights
        if self._split:
            parts = self._parts(batch, dtype)
            ids, lengths = [*ids, *parts.ids], [*lengths, *parts.lengths]
            if parts.weights is not None:
                one = parts.weights[0].new_ones(())
                weights = [*(weights or [one.expand(len(x), 1) for x in batch.ids]), *parts.weights]
        ids, lengths = [*ids, ids[0][:0]], [*lengths, torch.zeros_like(lengths[0])]
        weights = weights and [*weights, weights[0][:0]]
        vectors = [[x[i] for x in (lengths, ids) for i in picks] for picks in self._picks]
        return Request(vectors, weights and [[weights[i] for i in picks] for picks in self._picks])

    def _parts(self, batch: Batch, dtype: torch.dtype) -> Batch:
        """The bags of the split features, for each rank and with the numbers of its own rows."""
        schema, split, ranks = self._schema, self._split, self._peers.count
        ids, offsets, weights = batch.joined(split)
        if "mean" in (reduce := [schema.reduce_of(i) for i in split]):
            # No rank sees a whole bag, so each id takes its share along as a weight.
            tables = [schema.features[i] for i in split]
            params = lookup_params(schema.op, schema.widths, features=tables, reduce=reduce)
            uses = Uses(TORCH, Bags(ids, offsets, weights, *params), schema.heights)
            weights = uses.as_sums(ids.new_empty(0, dtype=dtype)).weights
        # Padding goes to one more bucket, which is not sent.
        ids = ids.long()
        ids = torch.where(ids < 0, batch.by_id(split, [x * ranks for x in self._shares]), ids)
        unused = ("feature_offsets", "total_blocks", "keeps_ids", "boundaries", "boundary_offsets")
        lengths, rows, origins, _, _ = TORCH.bind(
            BLOCK_BUCKETIZE,
            indices=ids,
            offsets=offsets,
            block_sizes=ids.new_tensor(self._shares),
            buckets=ranks + 1,
            numbers=(0 if weights is None else len(ids), 0, 0),
            **dict.fromkeys(unused, ids[:0]),
        )
        lengths = lengths.view((ranks + 1) * len(split), len(batch.lengths[0]))
        counts = lengths.sum(1).tolist()
        by_part = (
            None if weights is None else weights[:, None].index_select(0, origins).split(counts)
        )
        return Batch(rows.split(counts), lengths.unbind(), by_part)

    def answer(self, step: Step, kept: Any, got: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        # The ranks' batches become one, so that each rank's pooled rows lie together.
        count, peers, weights = len(self._picks[-1]), self._peers, None
        offsets = pad(_by_column([x[:count] for x in got]).cumsum(0), (1, 0))
        ids = [x[count:] for x in got]
        if kept is not None:
            sizes = [[x.shape[0] for x in each] for each in ids]
            weights = _by_column(send_vectors(peers, kept, sizes, step.dtype)).flatten()
        pooled = step.look_up(self._params, _by_column(ids), offsets, weights)
        message = Message(peers, step.sizes, [(step.sizes[-1], x) for x in self._widths])
        return message.send(pooled if self.columns[-1] else pooled[:, :0], step.gradient_scale)


class Fetched:
    """For features of one width. `columns` lists those in the one block of the answer."""

    def __init__(
        self, schema: Schema, layouts: Sequence[RowLayout], peers: Peers, features: list[int]
    ) -> None:
        self._op, self._peers, self.columns = schema.op, peers, [features]
        self._width = schema.width_of(features[0])
        # An id's key is its row in all of the tables, one after another.
        tables = list(dict.fromkeys(schema.features[i] for i in features))
        *starts, self._height = accumulate((schema.shapes[x][0] for x in tables), initial=0)
        self._starts = [starts[tables.index(schema.features[i])] for i in features]
        shards = [
            (start + layouts[table].bounds[rank], table, rank)
            for start, table in zip(starts, tables)
            for rank in layouts[table].holders
        ]
        idle = set(peers.order) - {rank for _, _, rank in shards}
        shards += [(self._height, tables[0], rank) for rank in idle]
        self._firsts = [first for first, _, _ in shards]
        self._picks = [[i for i, x in enumerate(shards) if x[2] == rank] for rank in peers.order]
        served = [shards[i][1] for i in self._picks[-1]] * peers.count
        self._params = lookup_params(schema.op, schema.widths, features=served, reduce="none")
        reduce = "none" if schema.reduce == "none" else [schema.reduce_of(i) for i in features]
        self._own_params = lookup_params(
            schema.op, [self._width], features=[0] * len(features), reduce=reduce
        )

    def known_sizes(self, sizes: list[int], counts: Any) -> None:
        """Only a sender knows how many of its ids are distinct."""

    def ask(self, batch: Batch, dtype: torch.dtype) -> Request:
        ids, offsets, weights = batch.joined(features := self.columns[0])
        keys = torch.where(ids < 0, -1, ids + batch.by_id(features, self._starts))
        numbers, used = renumbered(TORCH, Grouping(keys, "padded", self._op), self._height)
        keys = torch.where(used.array < 0, self._height, used.array)
        cuts = torch.searchsorted(keys, keys.new_tensor([*self._firsts, self._height])).tolist()
        rows = [keys[a:b] - first for (a, b), first in zip(pairwise(cuts), self._firsts)]
        vectors = [[rows[i] for i in picks] for picks in self._picks]
        return Request(vectors, (vectors, numbers.array, offsets, weights))

    def answer(self, step: Step, kept: Any, got: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
        asked, *batch = kept
        ids = list(chain(*got))
        offsets = ids[0].new_tensor([0, *accumulate([x.shape[0] for x in ids])])
        rows = step.look_up(self._params, torch.cat(ids), offsets, None)
        sent = [sum([x.shape[0] for x in each]) for each in got]
        sizes = [[x.shape[0] for x in each] for each in asked]
        message = Message(self._peers, sent, [(sum(each), self._width) for each in sizes])
        by_shard: dict[int, Tensor] = {}
        for picks, block, each in zip(self._picks, message.send(rows, step.gradient_scale), sizes):
            by_shard.update(zip(picks, block.split(each)))
        table = torch.cat([by_shard[i] for i in range(len(by_shard))])
        return [look_up([table], self._own_params, *batch)]
