"""An all-to-all through shared memory, for gloo ranks that all run on one machine.

gloo sends through TCP and two helper threads even there, which takes about half of a step. Here a
rank copies its blocks to an outbox that the others have mapped, and tells each through a pipe where
its block is. The pipe orders the memory accesses, and is closed if its writer dies.

A rank has two outboxes, and uses them in turn. It fills one again only after every peer's notice of
the exchange in between, which that peer wrote after it had copied its earlier block out.
"""

from __future__ import annotations

import mmap
import os
import secrets
import select
import struct
import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ops_torch import _private

_NOTICE = struct.Struct("qqq")  # The number of the exchange, and a block's start and size in bytes.
_MOST_RANKS = 64  # A rank keeps four files open for each peer.
_BY_GROUP: weakref.WeakKeyDictionary[Any, SharedMemory | None] = weakref.WeakKeyDictionary()


class _Outbox:
    """A file in memory, which has no name to leave behind. Only its writer makes it grow."""

    def __init__(self, file: int) -> None:
        self._file, self._bytes = file, np.empty(0, np.uint8)

    def span(self, start: int, size: int, may_grow: bool = False) -> Any:
        if start + size > len(self._bytes):
            if may_grow:
                os.posix_fallocate(self._file, 0, (start + size) * 5 // 4)
            self._bytes = np.frombuffer(mmap.mmap(self._file, 0), np.uint8)
        return self._bytes[start : start + size]


class _Peer(NamedTuple):
    rank: int
    writes: int
    reads: int
    outboxes: list[_Outbox]


class _Address(NamedTuple):
    """Where a rank's files are. No process on another machine has a file of that `name`."""

    name: str
    process: int
    outboxes: list[int]
    pipes: dict[int, int]


def _close(files: list[int]) -> None:
    while files:
        os.close(files.pop())


def _bytes_of(x: Tensor) -> Any:
    return x.detach().numpy().view(np.uint8)


class SharedMemory:
    def __init__(self, group: Any) -> None:
        self._files: list[int] = []
        self._outboxes: list[_Outbox] = []
        self._peers: list[_Peer] = []
        self._count, self._patience = 0, _private.timeout_of(group).total_seconds()
        weakref.finalize(self, _close, self._files)

    @staticmethod
    def of(group: Any) -> SharedMemory | None:
        """It is None on all ranks or on none. The first call for a group is collective."""
        group = group or dist.group.WORLD
        if group not in _BY_GROUP:
            is_gloo = "cpu:gloo" in dist.get_backend_config(group)
            suits = is_gloo and 1 < dist.get_world_size(group) <= _MOST_RANKS
            with _private.unobserved():
                _BY_GROUP[group] = SharedMemory(group)._connected(group) if suits else None
        return _BY_GROUP[group]

    def _connected(self, group: Any) -> SharedMemory | None:
        rank, count = dist.get_rank(group), dist.get_world_size(group)
        others, own, works = [r for r in range(count) if r != rank], None, False
        if os.environ.get("JAGGED_OPS_SHARED_MEMORY") != "0":
            with suppress(OSError):
                own = self._offer(others)
        addresses: list[Any] = [None] * count
        dist.all_gather_object(addresses, own and tuple(own), group)
        if own is not None and all(addresses):
            with suppress(OSError):  # They are on other machines, or in other containers.
                self._peers = [self._open(r, _Address(*addresses[r]), rank, own) for r in others]
                works = True
        verdicts = [False] * count
        dist.all_gather_object(verdicts, works, group)
        return self if all(verdicts) else None

    def _kept(self, file: int) -> int:
        self._files.append(file)
        return file

    def _offer(self, others: list[int]) -> _Address:
        name, pipes = f"jagged-ops-{secrets.token_hex(16)}", {}
        files = [self._kept(os.memfd_create(name)) for _ in range(2)]
        self._outboxes = list(map(_Outbox, files))
        for rank in others:
            reads, writes = os.pipe()
            os.close(reads)  # The peer opens its own end, by the path of the other.
            pipes[rank] = self._kept(writes)
        return _Address(name, os.getpid(), files, pipes)

    def _open(self, rank: int, theirs: _Address, own_rank: int, own: _Address) -> _Peer:
        folder = f"/proc/{theirs.process}/fd"
        if theirs.name not in os.readlink(f"{folder}/{theirs.outboxes[0]}"):
            raise FileNotFoundError(theirs.name)
        files = [self._kept(os.open(f"{folder}/{x}", os.O_RDWR)) for x in theirs.outboxes]
        reads = os.open(f"{folder}/{theirs.pipes[own_rank]}", os.O_RDONLY | os.O_NONBLOCK)
        return _Peer(rank, own.pipes[rank], self._kept(reads), list(map(_Outbox, files)))

    def outbox(self, size: int, dtype: torch.dtype) -> Tensor:
        """The memory that the next exchange sends. An array that is built in it is not copied."""
        return torch.from_numpy(self._next(size * dtype.itemsize)).view(dtype)

    def _next(self, size: int) -> Any:
        return self._outboxes[(self._count + 1) % 2].span(0, size, may_grow=True)

    def all_to_all(
        self, out: Tensor, received: Sequence[int], x: Tensor, sent: Sequence[int]
    ) -> None:
        """The sizes are those of the blocks of flat arrays, for the other ranks in order."""
        self._next(x.nbytes)[:] = _bytes_of(x)  # NumPy skips a copy of an array to itself.
        self._count += 1
        turn, target = self._count % 2, _bytes_of(out)
        for peer, start, size in zip(self._peers, accumulate(sent, initial=0), sent):
            notice = _NOTICE.pack(self._count, start * x.itemsize, size * x.itemsize)
            with suppress(BrokenPipeError):  # The read below reports that it has ended.
                os.write(peer.writes, notice)
        for peer, first, size in zip(self._peers, accumulate(received, initial=0), received):
            block = target[first * out.itemsize : (first + size) * out.itemsize]
            block[:] = peer.outboxes[turn].span(self._start_of(peer, len(block)), len(block))

    def _start_of(self, peer: _Peer, size: int) -> int:
        """Waits for the peer's notice of a block of that size."""
        waiting = select.poll()
        waiting.register(peer.reads, select.POLLIN)
        if not waiting.poll(min(self._patience * 1e3, 2**31 - 1)):
            problem = f"has not answered in {self._patience:g} seconds"
        elif not (notice := os.read(peer.reads, _NOTICE.size)):
            problem = "has ended"
        elif (found := _NOTICE.unpack(notice))[::2] != (self._count, size):
            problem = "is in another call. Every rank has to run each forward and backward pass"
        else:
            return found[1]
        raise RuntimeError(f"sharded tables: rank {peer.rank} {problem}")
