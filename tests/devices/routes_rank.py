"""Sharded tables on each route and with each kind of id, against the same tables on one device."""

import random
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.embedding_batches import batch_of
from tables_rank import FEATURES, POOLED, SHAPES, SIZES, batch, trained
from torch.testing import assert_close

from ops_torch import embedding
from ops_torch._tables.sharded_lookup import ShardedLookup
from ops_torch.distributed import Sharding
from ops_torch.nn import EmbeddingTables, ShardedEmbeddingTables

RANKS = range(len(SIZES))
ROUTES = [(False, False, False), (True, True, True), (True, False, True), (False, True, False)]


@contextmanager
def fetching(flags):
    """These tables are too small for any to be fetched by itself."""
    with mock.patch.object(ShardedLookup, "_fetches", return_value=flags):
        yield


def pair(placement, shapes=SHAPES, **options):
    torch.manual_seed(0)
    whole = EmbeddingTables(shapes, **options)
    options |= {"placement": placement, "average_gradients": False}
    tables = ShardedEmbeddingTables(shapes, **options)
    tables.load_state_dict(whole.state_dict())
    return tables, whole


def assert_same_gradients(tables, whole):
    for x, other in zip(tables.parameters(), whole.parameters(), strict=True):
        assert (x.grad is None) == (other.grad is None)
        if x.grad is not None:
            assert_close(x.grad.full_tensor(), other.grad.to_dense())


def assert_alike(tables, whole, given):
    """Compares this rank's result, and the gradients that all ranks' results give."""
    out, expected = tables(*given(dist.get_rank())), [whole(*given(r)) for r in RANKS]
    assert_close(out, expected[dist.get_rank()])
    sum(x.sin().sum() for x in [out, *expected]).backward()
    assert_same_gradients(tables, whole)


def with_strays(rank, dtype=torch.int64):
    """A batch without weights, with slack at both ends, and with ids outside the tables."""
    ids, offsets, _ = batch(rank, 1)
    ids = torch.nn.functional.pad(ids.long(), (2, 1), value=10**6)
    ids[::3] = torch.tensor([2**32 + 1, -5, 30, -(2**63)]).repeat(len(ids))[: len(ids[::3])]
    return ids.to(dtype), offsets + 2


def check_ids_outside_the_tables():
    alike = {name: (rows, 4) for name, (rows, _) in SHAPES.items()}
    for options in ({"out_of_range": "ignore"}, {"hashed": True}):
        for flags in ROUTES[:3]:
            with fetching(flags):
                assert_alike(*pair({"users": 2}, **POOLED, **options), with_strays)
        assert_alike(*pair("rows", alike, features=FEATURES, reduce="none", **options), with_strays)
    tables, whole = pair("auto", **POOLED, out_of_range="ignore", dtype={"tags": "float64"})
    assert_alike(
        tables, whole, lambda rank: with_strays(rank, [torch.int16, torch.int64][rank % 2])
    )

    tables, whole = pair("rows", **POOLED, hashed=True)
    sharding, (ids, offsets) = Sharding(SHAPES, 3, **POOLED, hashed=True), with_strays(0)
    stacks = [torch.zeros(stack.rows, stack.width) for stack in sharding.stacks]
    for name, first, rows, stack, start in sharding.pieces(dist.get_rank()):
        stacks[stack][start : start + rows] = whole[name].detach()[first : first + rows]
    assert_close(sharding.lookup(stacks, sharding.route(ids, offsets)), whole(ids, offsets))
    offsets[3] = -1 if dist.get_rank() == 1 else offsets[3]
    for call in (tables, sharding.route):
        with pytest.raises(ValueError, match="offsets"):
            call(ids, offsets)


def check_second_derivatives():
    """A penalty on the weights' gradient reaches the tables, as the mean over the ranks too."""
    whole = pair("rows", **POOLED)[1]
    tables = ShardedEmbeddingTables(SHAPES, placement={"tags": 2}, **POOLED)
    tables.load_state_dict(whole.state_dict())

    def penalty(module, rank):
        given = batch(rank, 0)
        (gradient,) = torch.autograd.grad(module(*given).sin().sum(), given[2], create_graph=True)
        return gradient.square().sum()

    (penalty(tables, dist.get_rank()) + sum(penalty(whole, r) for r in RANKS) / 3).backward()
    assert_same_gradients(tables, whole)


def check_ranks_that_disagree():
    tables, (ids, offsets, weights) = pair("auto", **POOLED)[0], batch(dist.get_rank(), 0)
    for odd_one in (None, weights.detach()):
        with pytest.raises(ValueError, match="weights on every rank or on none"):
            tables(ids, offsets, odd_one if dist.get_rank() == 1 else weights)
    with pytest.raises((TypeError, ValueError), match=r"indices to be a torch\.Tensor"):
        tables(ids.tolist() if dist.get_rank() == 2 else ids, offsets)


def check_a_random_case(seed):
    """Tables may have no rows, no columns or no feature, and a batch may be empty on every rank."""
    rng = random.Random(seed)
    pools, is_weighted, sizes = rng.random() < 0.8, rng.random() < 0.5, rng.choices([0, 1, 4], k=3)
    widths = [0, 2, 2, 5] if pools else [3]
    shapes = {name: (rng.choice([0, 1, 2, 7, 40]), rng.choice(widths)) for name in "abcd"}
    features = {str(i): rng.choice("abcd") for i in range(rng.randint(1, 5))}
    reduce = {name: rng.choice(["sum", "mean"]) for name in features} if pools else "none"
    placement = {name: rng.choice(["auto", "rows", "rows", 0, 2]) for name in shapes}

    def given(rank):
        batch = batch_of([shapes[x][0] for x in features.values()], sizes[rank], seed + rank)
        weights = torch.linspace(-1, 1, len(batch[0])) if is_weighted else None
        return *map(torch.from_numpy, batch), weights

    with fetching(tuple(rng.random() < 0.5 or not pools for _ in shapes)):
        assert_alike(*pair(placement, shapes, features=features, reduce=reduce), given)


def check_routes(random_cases):
    # Adam and the decay would show a row that was fetched and not read.
    adam = embedding.Adam(0.1, eps=1e-3, weight_decay=0.1)
    for flags in ROUTES:
        with fetching(flags):
            for placement in ("auto", "rows", 1):
                trained(adam, placement, **POOLED)
            check_second_derivatives()
    for seed in range(random_cases):
        check_a_random_case(seed)
    check_ids_outside_the_tables()
    check_ranks_that_disagree()
