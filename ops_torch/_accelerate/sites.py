"""Rewrites a gather or a scatter, with what torch's options make of the table it starts from."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from ops_core._arrays import as_matrix
from ops_core._ops.segment.indexing import index_select, scatter
from ops_core._ops.segment.reductions import segment_max, segment_min, segment_sum
from ops_core._ops.shared.ties import tied_with_zero
from ops_core._primitives.edges import gather_reduce
from ops_core._rewriting import kernels, sums
from ops_core._rewriting.graph import Graph
from ops_core._rewriting.values import Gather, Ids, Rows, Term, Value
from ops_torch import _private_dynamo as dynamo
from ops_torch._accelerate.ids import checked
from ops_torch._accelerate.indexing import Site
from ops_torch._accelerate.program import Writes, example, is_zeros, name_of, readers_of, structure
from ops_torch._accelerate.recording import Built, Recorded, Recorder, shape_of
from ops_torch._accelerate.softmax import Softmax, softmax
from ops_torch._backend import TORCH


class OurIndexing:
    """In torch our gather and scatter are the faster for narrow rows too."""

    def __init__(self, xp: Recorder) -> None:
        self._xp = xp

    def take(self, table: Any, ids: Ids) -> Any:
        return index_select(self._xp, table, 0, ids.array)

    def segment_sum(self, rows: Any, ids: Ids) -> Any:
        return segment_sum(self._xp, rows, ids.array, ids.size)


class SiteWriter:
    """Its methods return what a node becomes, or None if that has to run as written.

    Args:
        values: What has become of the nodes so far.
    """

    def __init__(
        self, graph: Graph, xp: Recorder, writes: Writes, values: dict[fx.Node, Any]
    ) -> None:
        self._graph, self._xp, self._writes, self._values = graph, xp, writes, values
        self._ids: dict[Hashable, Ids] = {}
        # The ids that are known not to be negative, as they were checked without being wrapped.
        self._not_wrapped: set[Ids] = set()

    def _checked_ids(self, node: fx.Node, site: Site) -> Ids:
        """One object for all the sites that index tables of one size by the same ids."""
        size, memory = example(site.table).shape[site.dim], self._writes.memory([site.ids])
        key = structure(site.ids), self._writes.last_before(memory, node), dynamo.hint(size)
        ids = self._ids.get(key)
        if ids is None or not (site.like == "index" or ids in self._not_wrapped):
            given = self._values[site.ids].array.reshape((example(site.ids).numel(),))
            array = self._xp.call(checked, given, size, site.like)
            self._xp.removable.discard(array.node)
            ids = self._ids.setdefault(key, Ids(array, dynamo.simplified(size)))
        if site.like != "index":
            self._not_wrapped.add(ids)
        dynamo.guard(ids.size == size)
        return ids

    def _is_spread_changed(self, node: fx.Node, site: Site) -> bool:
        memory = self._writes.memory([site.ids, *site.spread])
        return bool(site.spread) and self._writes.is_changed(memory, site.spread[-1], node)

    def gather(self, node: fx.Node, site: Site) -> Rows | Value | None:
        if self._is_spread_changed(node, site):
            return None
        gather = Gather(self._checked_ids(node, site), self._values[site.table].array)
        if site.fuses:
            if self._writes.may_change_after(site.table, node):
                self._xp.volatile.add(dynamo.storage_id(gather.table.fake))
            return Rows.of(Term(shape_of(example(node)), (gather,)))
        self._graph.notes.append("index_select")
        rows = self._xp.call(_selected_along, gather.table, site.dim, gather.ids.array)
        return Built(self._xp.like(rows.reshape(tuple(example(node).shape)), example(node)))

    def softmax(self, node: fx.Node, found: Softmax) -> Value:
        self._graph.notes.append("segment_softmax")
        ids, scores = self._checked_ids(node, found.site), self._values[found.scores].array
        out = self._xp.call(softmax, scores, ids.array, ids.size)
        # Our op saves its result for the backward pass, where the program does not.
        out = self._xp.call("clone", out) if self._writes.may_change_after(node, node) else out
        return Built(self._xp.like(out, example(node)))

    def scatter(self, node: fx.Node, site: Site) -> Value | None:
        is_in_place, is_new = name_of(node).endswith("_"), self._is_new_zeros(site.table, node)
        is_added = site.reduce == "sum" and (site.includes_table or is_new)
        if self._is_spread_changed(node, site):
            return None
        assert site.rows
        ids, rows = self._checked_ids(node, site), self._values[site.rows]
        table = self._values[site.table].array
        if is_added:
            out = _summed(self._graph, self._xp, site, rows, ids)
        elif is_new and site.reduce in ("min", "max") and not site.includes_table:
            out = tied_with_zero(_extreme)(self._xp, self._graph, rows, ids, site.reduce)
        else:
            out = _reduced(
                self._graph, self._xp, site, rows, ids, table, example(node).requires_grad
            )
        if is_in_place and not is_new:
            method = "add_" if is_added else "copy_"
            changed = self._xp.graph.call_method(method, (table.node, out.node))
            return Built(Recorded(self._xp, changed, table.fake))
        result = Built(
            self._xp.like(table + out if is_added and not is_new else out, example(node))
        )
        if is_in_place:
            self._values[site.table] = result
        return result

    def _is_new_zeros(self, table: fx.Node, scatter: fx.Node) -> bool:
        """Whether a table is zeros that nothing has seen yet, so that the sums can replace it."""
        is_first = is_zeros(table) and all(scatter is x or scatter < x for x in readers_of(table))
        return is_first and not self._writes.is_changed(set(), table, scatter)


def _selected_along(table: torch.Tensor, dim: int, ids: torch.Tensor) -> torch.Tensor:
    return index_select(TORCH, table, dim, ids)


def _summed_along(rows: torch.Tensor, dim: int, ids: torch.Tensor, size: int) -> torch.Tensor:
    return scatter(TORCH, rows, ids, dim, size)


def _summed(graph: Graph, xp: Recorder, site: Site, rows: Value, ids: Ids) -> Any:
    """Each segment's sum, times `alpha`."""
    out = sums.segment_sum(graph, rows, ids) if site.fuses else None
    if out is None:
        graph.notes.append("segment_sum")
        out = xp.call(_summed_along, rows.array, site.dim, ids.array, ids.size)
    return out if site.alpha == 1 else out * site.alpha


def _reduced(
    graph: Graph, xp: Recorder, site: Site, rows: Value, ids: Ids, table: Any, needs_grad: bool
) -> Any:
    """The result of `scatter_reduce`. A row of `table` that no id names stays as it is."""
    counts = graph.counts(ids).reshape((ids.size, *[1] * (table.ndim - 1)))
    if site.reduce in ("sum", "mean"):
        out = _summed(graph, xp, site, rows, ids)
        out = table + out if site.includes_table else out
        if site.reduce == "mean":
            out = out / (counts + 1 if site.includes_table else counts.clamp(1))
    elif site.includes_table:
        return kernels.segment_extreme(graph, rows, ids, table, site.reduce)
    else:
        out = _extreme(xp, graph, rows, ids, site.reduce)
        if needs_grad:
            # In torch's gradient the table shares in a tie, even where it is not included.
            shared = kernels.segment_extreme(graph, rows, ids, table.detach(), site.reduce)
            out = xp.where(torch.eq(out, table), shared, out)
    return out if site.includes_table else xp.where(counts > 0, out, table)


def _extreme(xp: Recorder, graph: Graph, rows: Value, ids: Ids, reduce: str) -> Any:
    """Each segment's "min" or "max", or 0 if it is empty."""
    term = rows.formula and rows.formula.only
    if term and term.is_gather:
        graph.notes.append("gather_reduce")
        (gather,) = term.gathers
        table, edges = as_matrix(graph.spread(gather, term.shape)), graph.edges(gather.ids, ids)
        out = gather_reduce(xp, table, edges, ids.size, reduce=reduce)
        return out.reshape((ids.size, *term.shape[1:]))
    graph.notes.append(f"segment_{reduce}")
    op = segment_max if reduce == "max" else segment_min
    return op(xp, rows.array, ids.array, ids.size, fill_value=0)
