"""What a rewritten graph does with ids as it runs: it checks them, and sorts them once."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ops_core._grouping import Grouping, Kind
from ops_core._primitives.prepared import PREPARE_EDGES
from ops_torch import _private
from ops_torch._backend import TORCH

_Prepared = tuple[Hashable, Sequence[Tensor]]


def _checked(ids: Tensor, size: int, like: str) -> Tensor:
    if ids.is_cpu:
        least, greatest = torch.aminmax(ids)
        if least.item() >= 0 and greatest.item() < size:
            return ids.to(torch.int32, memory_format=torch.contiguous_format, copy=True)
    # torch's own op wraps or raises as the program's would have, and a GPU need not wait for it.
    rows = torch.arange(size, dtype=torch.int32, device=ids.device)
    return rows[ids].contiguous() if like == "index" else getattr(rows, like)(0, ids)


_checked_op = torch.library.custom_op("jagged_ops_accelerate::checked", _checked, mutates_args=())
_checked_op.register_fake(lambda ids, size, like: ids.new_empty(ids.shape, dtype=torch.int32))
# It may be called only for the error that it raises.
_private.keep_in_order(_checked_op)


def checked(ids: Tensor, size: int, like: str) -> Tensor:
    """int32 ids in `[0, size)`. Others fare as in "index", "index_select" or "gather"."""
    return (_checked_op if _private.is_fake_or_traced() else _checked)(ids, size, like)


class RecentEdges:
    """The prepared edges that the last call of a function used, which the next may use again."""

    def __init__(self) -> None:
        self._last: list[_Prepared] = []

    @contextmanager
    def in_use(self) -> Iterator[None]:
        outer = _CALL.earlier, _CALL.used
        _CALL.earlier, _CALL.used = self._last, []
        try:
            yield
        finally:
            self._last = _CALL.used
            _CALL.earlier, _CALL.used = outer


class _Call(threading.local):
    earlier: Sequence[_Prepared] = ()
    used: list[_Prepared] | None = None


_CALL = _Call()


def _prepare(
    source: Tensor, target: Tensor, sources: int, targets: int, kind: str, dtype: str
) -> Sequence[Tensor]:
    first = Grouping(source, cast(Kind, kind), "prepare_edges: sources")
    second = Grouping(target, cast(Kind, kind), "prepare_edges: targets")
    sizes = {"sources": sources, "targets": targets}
    return TORCH.bind(PREPARE_EDGES, source=first, target=second, **sizes, dtype=dtype)


def _found(known: Iterable[_Prepared], source: Tensor, target: Tensor, *rest: Any) -> _Prepared:
    """Finds prepared edges by their values, or prepares them.

    Identity would miss ids that a function computes anew, such as edges with self-loops added, and
    a version counter misses writes through `.data` or NumPy.
    """
    key = *rest, source.device, source.dtype, target.dtype
    for entry in known:
        if (
            entry[0] == key
            and torch.equal(entry[1][0], source)
            and torch.equal(entry[1][6], target)
        ):
            return entry
    with torch.inference_mode(False):  # A later call may have to save them for backward.
        return key, _prepare(source, target, *rest)


def _is_captured(ids: Tensor) -> bool:
    """Whether a CUDA graph is being recorded, in which the host cannot compare ids."""
    return ids.is_cuda and torch.cuda.is_current_stream_capturing()


def prepared(source: Tensor, target: Tensor, sources: int, targets: int) -> Sequence[Tensor]:
    """The results of the primitive `prepare_edges`, which the running call remembers."""
    used, arguments = _CALL.used, (source, target, sources, targets, "ids", "int32")
    if used is None or _is_captured(source) or _private.is_traced_or_transformed():
        return _prepare(*arguments)
    entry = _found((*used, *_CALL.earlier), *arguments)
    if not any(x is entry for x in used):
        used.append(entry)
    return entry[1]


_BY_OWNER = WeakTensorKeyDictionary()


# The tag keeps it out of inductor's CUDA graphs, whose memory it could not hold on to.
@torch.library.custom_op(
    "jagged_ops_accelerate::prepared", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def prepared_for(
    owner: Tensor,
    place: str,
    source: Tensor,
    target: Tensor,
    sources: int,
    targets: int,
    kind: str,
    dtype: str,
) -> list[Tensor]:
    """The same for compiled code, which lives for good and so must not hold them itself.

    The last edges of each `place` in the code are remembered while the tensor `owner` lives.
    """
    arguments = source, target, sources, targets, kind, dtype
    if _is_captured(source):
        return list(_prepare(*arguments))
    known = _BY_OWNER.setdefault(owner, {})
    entry = known[place] = _found(tuple(known.values()), *arguments)
    # Inductor reuses the memory of an op's results.
    return [x.clone() for x in entry[1]]


prepared_for.register_fake(lambda owner, place, *arguments: _prepare(*arguments))
