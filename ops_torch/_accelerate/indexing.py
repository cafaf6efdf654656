"""Recognises torch's many ways to gather and scatter whole rows.

Each reader has the arguments of torch's function. It returns a `Site`, or why there is none.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from ops_core._rewriting import costs
from ops_torch import _private_dynamo as dynamo
from ops_torch._accelerate import gains
from ops_torch._accelerate.program import (
    called_like,
    example,
    is_readable,
    is_tensor,
    name_of,
    number,
)
from ops_torch._devices import why_no_kernels

_NOT_ROWS = "it does not index whole slices along one axis"
_NOT_SPREAD = "its index is not one vector of ids, spread over the other axes"
_FLOATS = torch.float32, torch.float64, torch.bfloat16, torch.float16
_RESHAPES = ("view", "reshape", "unsqueeze", "getitem")
_REPEATS = ("expand", "expand_as", "broadcast_to", "repeat", "tile", "contiguous", "long")


@dataclass(frozen=True)
class Site:
    """A gather `table[ids]`, or with `rows` a scatter of those into `table`."""

    table: fx.Node
    ids: fx.Node
    # The op whose treatment of ids out of range this one has. Only "index" wraps negative ones.
    like: str
    rows: fx.Node | None = None
    reduce: str = "sum"
    includes_table: bool = True
    alpha: float = 1
    dim: int = 0
    # The nodes by which the program spread the ids over the columns.
    spread: tuple[fx.Node, ...] = ()
    # Whether its rows may stay a formula. If not, only the op itself is replaced.
    fuses: bool = False

    @property
    def work(self) -> Any:
        """The elements that it moves. torch is no faster on rows below a certain width."""
        extents = list(map(dynamo.hint, example(self.table).shape))
        width = math.prod(extents) // extents[self.dim]
        return example(self.ids).numel() * max(costs.MIN_WIDTH, width)


def _along(site: Site, dim: Any) -> Site | str:
    rank, dim = example(site.table).ndim, number(dim)
    return replace(site, dim=dim % rank) if rank and isinstance(dim, int) else _NOT_ROWS


def _subscripted(site: Callable[[fx.Node], Site], index: Any) -> Site | str:
    """Reads `x[ids]`, `x[:, ids]`, `x[..., ids, :]` and the like."""
    parts = list(index) if isinstance(index, tuple) else [index]
    (at, *others) = [i for i, x in enumerate(parts) if x not in (Ellipsis, slice(None))] or [0, 0]
    if others or not is_tensor(parts[at]):
        return _NOT_ROWS
    return _along(site(parts[at]), at - len(parts) if Ellipsis in parts[:at] else at)


def _by_element(given: Site, dim: Any, rows: fx.Node) -> Site | str:
    """Finds the vector of ids that was expanded or repeated to the shape of `rows`."""
    site, index, spread = _along(given, dim), given.ids, []
    if isinstance(site, str) or example(index).shape != example(rows).shape:
        return _NOT_ROWS
    count, is_vector = example(index).shape[site.dim], False
    while example(index).ndim > 1:
        name, inner = name_of(index), next(iter(index.all_input_nodes), index)
        if name not in _RESHAPES + _REPEATS or not is_readable(inner):
            return _NOT_SPREAD
        new, old = example(index), example(inner)
        if name in _REPEATS and not is_vector:
            keeps_ids = new.ndim == old.ndim and old.shape[site.dim] == count
        else:
            # From here on the ids are only reshaped, which keeps their order.
            keeps_ids = is_vector = new.numel() == old.numel() == count
        if not keeps_ids or (name == "getitem" and not _only_adds_axes(index.args[1])):
            return _NOT_SPREAD
        spread.append(index)
        index = inner
    return replace(site, ids=index, spread=tuple(spread))


def _only_adds_axes(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(x in (None, Ellipsis, slice(None)) for x in parts)


def _getitem(node: fx.Node, x: Any, index: Any) -> Site | str:
    return _subscripted(lambda ids: Site(x, ids, "index"), index)


def _index_select(node: fx.Node, input: Any, dim: Any, index: Any) -> Site | str:
    return _along(Site(input, index, "index_select"), dim)


def _gather(node: fx.Node, input: Any, dim: Any, index: Any) -> Site | str:
    return _by_element(Site(input, index, "gather"), dim, node)


def _embedding(
    node: fx.Node,
    input: Any,
    weight: Any,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = 2.0,
    scale_grad_by_freq: Any = False,
    sparse: Any = False,
) -> Site | str | None:
    is_plain = padding_idx is None and max_norm is None and not (scale_grad_by_freq or sparse)
    is_functional = node.target is torch.nn.functional.embedding
    return Site(weight, input, "index_select") if is_plain and is_functional else None


def _index_add(
    node: fx.Node, input: Any, dim: Any, index: Any, source: Any, *, alpha: Any = 1
) -> Site | str:
    return _along(Site(input, index, "index_select", source, alpha=alpha), dim)


def _scatter_add(node: fx.Node, input: Any, dim: Any, index: Any, src: Any) -> Site | str:
    return _by_element(Site(input, index, "gather", src), dim, src)


def _scatter_reduce(
    node: fx.Node,
    input: Any,
    dim: Any,
    index: Any,
    src: Any,
    reduce: str,
    *,
    include_self: bool = True,
) -> Site | str:
    if reduce not in ("sum", "mean", "amin", "amax"):
        return "only sums, means, minima and maxima have a rule"
    site = Site(input, index, "gather", src, reduce.removeprefix("a"), include_self)
    return _by_element(site, dim, src)


def _index_put(
    node: fx.Node, input: Any, indices: Any, values: Any, accumulate: bool = False
) -> Site | str:
    if not accumulate:
        return "only sums, means, minima and maxima have a rule"
    return _subscripted(lambda ids: Site(input, ids, "index", values), tuple(indices))


_READERS: dict[str, Callable[..., Site | str | None]] = {
    "embedding": _embedding,
    "gather": _gather,
    "getitem": _getitem,
    "index_add": _index_add,
    "index_put": _index_put,
    "index_select": _index_select,
    "scatter_add": _scatter_add,
    "scatter_reduce": _scatter_reduce,
}


def is_indexing(name: str, tensor_count: int) -> bool:
    """Whether an op of that many tensors gathers or scatters, and so has an entry in the report."""
    if name == "getitem":
        return tensor_count > 1
    return name.removesuffix("_") in (*_READERS, "scatter", "index_reduce", "index_copy")


def is_candidate(node: fx.Node) -> bool:
    return is_indexing(name_of(node), sum(map(is_tensor, node.all_input_nodes)))


def read(node: fx.Node) -> Site | str:
    """What a candidate does, or why it is left."""
    tensors = [x for x in (node, *node.all_input_nodes) if is_tensor(x)]
    if not all(map(is_readable, tensors)):
        return "it is empty, its sizes depend on data, or it is not on plain tensors"
    reader = _READERS.get(name_of(node).removesuffix("_"))
    site = reader and called_like(node, reader, node)
    if not isinstance(site, Site):
        return site or "there is no rule for it, or for these arguments"
    table, ids, rows = map(example, (site.table, site.ids, site.rows or node))
    if table.dtype not in _FLOATS or not table.dtype == rows.dtype == example(node).dtype:
        return "its rows are not floats of one dtype"
    if ids.dtype not in (torch.int32, torch.int64) or not isinstance(site.alpha, (int, float)):
        return "there is no rule for it, or for these arguments"
    if not table.ndim or not ids.ndim or (site.rows and ids.ndim > 1):
        return _NOT_ROWS
    if rows.shape != (*table.shape[: site.dim], *ids.shape, *table.shape[site.dim + 1 :]):
        return _NOT_ROWS
    if site.dim and not (site.reduce == "sum" and site.includes_table):
        return "along an axis after the first, only sums have a rule"
    if len({example(x).device for x in tensors}) > 1:
        return "its tensors are on several devices"
    return why_no_kernels(table.device) or _sized(site, table, ids)


def _sized(site: Site, table: torch.Tensor, ids: torch.Tensor) -> Site | str:
    if gains.is_too_small(site.work):
        return "it is too small to gain"
    if not (1 < ids.numel() < 2**31 and table.shape[site.dim] < 2**31):
        return "it has one id, or too many rows for 32-bit ids"
    nodes, *row = map(dynamo.hint, table.shape)
    shape, is_by_rows = (
        (dynamo.hint(ids.numel()), *row),
        ids.ndim == 1 and nodes > 1 and not site.dim,
    )
    return replace(site, fuses=is_by_rows and not costs.why_left(shape, nodes))
