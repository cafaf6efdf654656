"""All-to-alls of exact sizes, in which a rank's block for itself is neither sent nor copied.

A list with an entry for each rank is in the order of `Peers.order`, which has this rank last. The
blocks for the others then lie together in an array, as the collective needs them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ops_core._container.host import NDArray
from ops_torch._tables.sharded_memory import SharedMemory


class Peers(NamedTuple):
    group: Any
    rank: int
    count: int  # type: ignore[assignment]

    @property
    def order(self) -> list[int]:
        return [*range(self.rank), *range(self.rank + 1, self.count), self.rank]

    def outbox(self, size: int, like: Tensor) -> Tensor:
        """A flat array to fill for the next `all_to_all`."""
        memory = SharedMemory.of(self.group) if like.is_cpu and size > 0 else None
        return memory.outbox(size, like.dtype) if memory else like.new_empty(size)

    def all_to_all(self, out: Tensor, received: list[int], x: Tensor, sent: list[int]) -> None:
        """The sizes are those of the blocks of flat arrays, for the other ranks only."""
        if x.is_cpu and (memory := SharedMemory.of(self.group)):
            memory.all_to_all(out, received, x, sent)
        else:
            self.through_the_group(out, received, x, sent)

    def through_the_group(
        self, out: Tensor, received: list[int], x: Tensor, sent: list[int]
    ) -> None:
        received, sent = ([*each[: self.rank], 0, *each[self.rank :]] for each in (received, sent))
        dist.all_to_all_single(out, x, received, sent, self.group)

    def gathered(self, numbers: list[int], device: torch.device) -> NDArray:
        """Every rank's numbers, of which all have as many, as a row for each rank by number."""
        own = torch.tensor(numbers * (self.count - 1), dtype=torch.int64, device=device)
        out, sizes = torch.empty_like(own), [len(numbers)] * (self.count - 1)
        self.all_to_all(out, sizes, own, sizes)
        others = out.cpu().numpy().reshape(self.count - 1, len(numbers))
        return np.concatenate([others[: self.rank], [numbers], others[self.rank :]])


class Message(NamedTuple):
    """Sends `rows[i]` rows of an array to each rank, and gets a block of `shapes[i]` from it."""

    peers: Peers
    rows: list[int]
    shapes: list[tuple[int, ...]]

    def send(self, x: Tensor, gradient_scale: float = 1) -> Sequence[Tensor]:
        """Differentiable. The gradient is scaled on the way, in a copy that it needs anyway."""
        if x.requires_grad and torch.is_grad_enabled():
            return _Send.apply(self, gradient_scale, x)
        return self._forth(x)

    def _sizes(self, row_shape: Sequence[int]) -> tuple[list[int], list[int]]:
        width = math.prod(row_shape)
        return [n * width for n in self.rows[:-1]], [math.prod(x) for x in self.shapes[:-1]]

    def _forth(self, x: Tensor) -> tuple[Tensor, ...]:
        sent, received = self._sizes(x.shape[1:])
        cut, out = len(x) - self.rows[-1], x.new_empty(sum(received))
        self.peers.all_to_all(out, received, x[:cut].contiguous().flatten(), sent)
        return *map(Tensor.view, out.split(received), self.shapes), x[cut:]

    def _back(self, blocks: Sequence[Tensor], scale: float) -> Tensor:
        *others, own = blocks
        received, sent = self._sizes(own.shape[1:])
        out, cut = own.new_empty(sum(self.rows), *own.shape[1:]), sum(self.rows[:-1])
        if len(others) == 1 and scale == 1:
            flat = others[0].contiguous().flatten()
        else:
            flat = self.peers.outbox(sum(sent), own)
            for block, part in zip(others, flat.split(sent)):
                torch.mul(block, scale, out=part.view(block.shape))
        torch.mul(own, scale, out=out[cut:])
        self.peers.all_to_all(out[:cut].flatten(), received, flat, sent)
        return out


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: Message, scale: float, x: Tensor) -> Any:
        ctx.message, ctx.scale = message, scale
        return message._forth(x)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return None, None, _SendBack.apply(ctx.message, ctx.scale, *cotangents)


class _SendBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: Message, scale: float, *blocks: Tensor) -> Tensor:
        ctx.message, ctx.scale = message, scale
        return message._back(blocks, scale)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        return None, None, *ctx.message.send(cotangent * ctx.scale)


def send_vectors(
    peers: Peers,
    vectors: Sequence[Sequence[Tensor]],
    sizes: Sequence[Sequence[int]],
    dtype: torch.dtype,
) -> list[Sequence[Tensor]]:
    """Sends a list of vectors or columns to each rank, and gets some of `sizes[i]` from it."""
    rows = [sum([x.shape[0] for x in each]) for each in vectors]
    joined = torch.cat(list(chain(*vectors))).to(dtype)
    blocks = Message(peers, rows, [(sum(each), *joined.shape[1:]) for each in sizes]).send(joined)
    return [block.split(list(each)) for block, each in zip(blocks, sizes)]


def send_sizes(peers: Peers, vectors: Sequence[Sequence[Tensor]]) -> list[list[int]]:
    """The `sizes` for `send_vectors`. All ranks have equally many vectors for any one rank."""
    count, device = len(vectors[-1]), vectors[-1][0].device
    own = torch.tensor([x.shape[0] for x in chain(*vectors)], device=device)
    message = Message(peers, [len(each) for each in vectors], [(count,)] * peers.count)
    sizes = iter(torch.cat(list(message.send(own))).tolist())
    return [list(islice(sizes, count)) for _ in vectors]
