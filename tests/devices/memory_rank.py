"""The exchange through shared memory: when it is used, what arrives, and how it fails."""

import os
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from ops_torch._tables import sharded_memory
from ops_torch._tables.sharded_memory import SharedMemory
from ops_torch.nn import ShardedEmbeddingTables


def by_gloo_alone():
    return mock.patch.object(SharedMemory, "of", return_value=None)


def look_up(group):
    tables = ShardedEmbeddingTables({"a": (9, 2)}, group=group, init=torch.nn.init.ones_)
    assert tables(torch.tensor([1, 8]), torch.tensor([0, 2])).tolist() == [[2, 2]]


def check_blocks_of_changing_sizes(memory):
    """A rank that is ahead must not write over a block that another has yet to read."""
    rank, rng = dist.get_rank(), random.Random(0)
    others = [r for r in range(3) if r != rank]
    for step in range(200):
        sizes = [rng.choices([0, 1, 1000, 500 * step], k=3) for _ in range(3)]

        def blocks(pairs, step=step, sizes=sizes):
            return torch.cat([torch.arange(sizes[a][b]) + 9 * step + 3 * a + b for a, b in pairs])

        expected = blocks((r, rank) for r in others)
        out, x = torch.empty_like(expected), blocks((rank, r) for r in others)
        memory.all_to_all(
            out, [sizes[r][rank] for r in others], x, [sizes[rank][r] for r in others]
        )
        assert out.equal(expected)


def check_that_one_rank_decides_for_all():
    is_off = mock.patch.dict(os.environ, JAGGED_OPS_SHARED_MEMORY="0")
    # To the others, a rank on another machine is a process with other files.
    is_elsewhere = mock.patch.object(os, "getpid", return_value=os.getppid())
    has_no_files = mock.patch.object(os, "pipe", side_effect=OSError)
    for obstacle in (is_off, is_elsewhere, has_no_files):
        group, before = dist.new_group(), len(os.listdir("/proc/self/fd"))
        with obstacle if dist.get_rank() == 1 else nullcontext():
            assert SharedMemory.of(group) is None
        assert len(os.listdir("/proc/self/fd")) <= before
        look_up(group)


def check_failures():
    one, rank = torch.ones(2), dist.get_rank()
    with pytest.raises(RuntimeError, match="is in another call"):
        SharedMemory.of(dist.new_group()).all_to_all(torch.ones(4), [2, 2], one, [1, 1])
    late, ended = (SharedMemory.of(dist.new_group()) for _ in range(2))
    assert late._patience > 60
    late._patience = 0.01
    if rank == 0:
        sharded_memory._close(ended._files)
    for memory, words in [(late, "rank 0 has not answered"), (ended, "rank 0 has ended")]:
        if rank > 0:
            with pytest.raises(RuntimeError, match=words):
                memory.all_to_all(torch.ones(2), [1, 1], one, [1, 1])


def check_shared_memory():
    check_blocks_of_changing_sizes(SharedMemory.of(None))
    with mock.patch.object(dist, "all_to_all_single", side_effect=AssertionError):
        look_up(None)
    check_that_one_rank_decides_for_all()
    check_failures()
