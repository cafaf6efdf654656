"""Runs a graph's nodes on lazy values, and records what comes of them in a new graph."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from ops_core._rewriting.graph import Graph
from ops_core._rewriting.values import Rows, Value
from ops_torch import _private_dynamo as dynamo
from ops_torch._accelerate import operations, products, softmax
from ops_torch._accelerate.indexing import Site, is_candidate
from ops_torch._accelerate.program import (
    METADATA,
    ZEROS,
    Writes,
    called_like,
    example,
    is_readable,
    is_tensor,
    is_view,
    name_of,
    operands_of,
    readers_of,
)
from ops_torch._accelerate.recording import Built, Recorded, Recorder, shape_of
from ops_torch._accelerate.sites import OurIndexing, SiteWriter


class Interpreter:
    """One pass over a graph.

    Args:
        sites: The gathers and scatters that are worth rewriting.
        needed: The tensors that an earlier pass had to build. Their formulas would repeat work.
    """

    def __init__(
        self, module: fx.GraphModule, sites: Mapping[fx.Node, Site], needed: Collection[fx.Node]
    ) -> None:
        self._module, self._sites, self._needed = module, sites, needed
        calls = [x for x in module.graph.nodes if x.op.startswith("call")]
        results = [example(x) for x in calls if is_readable(x)]
        self._xp = Recorder(results[0].fake_mode, any(x.requires_grad for x in results))
        self._graph = Graph(self._xp, OurIndexing(self._xp))
        self._pure = {x for x in module.graph.nodes if operations.is_pure(x)}
        self._pure |= {x for x in sites if not name_of(x).endswith("_")}
        shape_readers = {x for x in module.graph.nodes if METADATA.get(name_of(x)) == 0}
        self._writes = Writes(module.graph, self._pure | shape_readers)
        self._edge_counts = {
            dynamo.hint(example(x.ids).shape[0]) for x in sites.values() if x.fuses
        }
        found = {x: softmax.find(x, sites, self._writes) for x in module.graph.nodes}
        self._softmaxes = {node: x for node, x in found.items() if x}
        self._within_softmax = {x for pattern in self._softmaxes.values() for x in pattern.inner}
        self._values: dict[fx.Node, Any] = {}
        self._site_writer = SiteWriter(self._graph, self._xp, self._writes, self._values)
        # For each formula, the gathers that it holds, and the memory that it has yet to read.
        self._origins: dict[fx.Node, set[fx.Node]] = {}
        self._reads: dict[fx.Node, set[Hashable]] = {}
        # Formulas that are cheaper to evaluate than the nodes that they came from.
        self._improved: set[fx.Node] = set()
        # Each tensor that was built though it had a formula.
        self.built: set[fx.Node] = set()
        self.notes: dict[fx.Node, list[str]] = {}

    def run(self) -> fx.GraphModule:
        for node in self._module.graph.nodes:
            found = self._rewritten(node)
            self._values[node] = self._as_written(node) if found is None else found
        return self._xp.finish(self._module)

    def _known(self, x: Any) -> Any:
        if not isinstance(x, Recorded):
            return x
        if not is_readable(x.fake):
            return Value((), "", lambda: x)
        return Built(x)

    def _stand_in(self, node: fx.Node) -> Recorded:
        """A tensor that takes no memory, for the ops that read only a node's shape and dtype."""
        fake = example(node)
        return self._xp.full((), 0, fake.dtype, fake).expand(tuple(fake.shape))

    def _as_written(self, node: fx.Node) -> Any:
        operands = operands_of(node)

        def argument(x: fx.Node) -> Any:
            value = self._values[x]
            if isinstance(value, list):
                return [part.array.node for part in value]
            if not isinstance(value, Value):
                return value
            is_read = x in operands or isinstance(value, Built) or not value.shape
            return (value.array if is_read else self._stand_in(x)).node

        copy = self._xp.graph.node_copy(node, argument)
        if target := products.faster_target(node):
            copy.op, copy.target = "call_function", target
        is_pure = node in self._pure or name_of(node) in (*METADATA, *ZEROS, "repeat", "tile")
        # An unused gather still has to raise for a bad id, unless its formula has checked them.
        if is_pure and (node in self.built or not is_candidate(node)):
            self._xp.removable.add(copy)
        return self._known(self._xp.known(copy, example(node)))

    @contextmanager
    def _noting(self, sites: Collection[fx.Node]) -> Iterator[list[str]]:
        """Credits the rewrites within this context to `sites`."""
        notes: list[str] = []
        outer, self._graph.notes = self._graph.notes, notes
        yield notes
        self._graph.notes = outer
        for site in sites if notes else ():
            self.notes.setdefault(site, []).extend(notes)

    def _rewritten(self, node: fx.Node) -> Any:
        name, operands, site = name_of(node), operands_of(node), self._sites.get(node)
        if name == "getitem" and operands and isinstance(parts := self._values[operands[0]], list):
            return self._part(node, parts)
        if node in self._within_softmax:
            return Built(self._stand_in(node))
        if pattern := self._softmaxes.get(node):
            with self._noting([x for x in pattern.inner if x in self._sites]):
                return self._site_writer.softmax(node, pattern)
        if not (site or self._is_on_edges(node, operands)):
            return None
        origins = {x for operand in operands for x in self._origins.get(operand, ())}
        origins |= {node} if site else set()
        with self._noting(origins) as notes:
            if site and site.rows:
                return self._site_writer.scatter(node, site)
            step = operations.Step(node, self._graph, self._xp, self._values.__getitem__)
            if site:
                found = self._site_writer.gather(node, site)
            else:
                found = called_like(node, operations.READERS[name], step)
        if not isinstance(found, (Rows, list)):
            return found
        follows = name not in ("mul", "div", "truediv", "cat", "concat", "concatenate")
        if site or notes or (follows and not self._improved.isdisjoint(operands)):
            self._improved.add(node)
        reads = self._writes.memory([node, *operands])
        self._reads[node] = reads.union(*(self._reads.get(x, ()) for x in operands))
        self._origins[node] = origins
        if isinstance(found, Rows):
            return self._lazy(node, found)
        written = functools.cache(lambda: self._as_written(node))

        def part(i: int, rows: Rows) -> Value:
            def build() -> Any:
                piece = self._xp.graph.call_function(operator.getitem, (written(), i))
                return self._xp.known(piece, example(node)[i])

            return Value(rows.shape, self._xp.dtype(example(node)[i]), build, rows)

        parts = [part(*x) for x in enumerate(found)]
        is_split_up = all(name_of(x) == "getitem" and is_tensor(x) for x in node.users)
        return parts if is_split_up and not self._is_overwritten(node) else None

    def _part(self, node: fx.Node, parts: list[Value]) -> Value:
        whole, index = node.args
        assert isinstance(whole, fx.Node) and isinstance(index, int)
        self._origins[node], self._reads[node] = self._origins[whole], self._reads[whole]
        is_array = self._is_exposed(node) or self._is_overwritten(node)
        return Built(parts[index].array) if is_array else parts[index]

    def _is_on_edges(self, node: fx.Node, operands: list[fx.Node]) -> bool:
        if node not in self._pure or not operands:
            return False
        results = example(node) if isinstance(example(node), (tuple, list)) else [example(node)]
        tensors = [*results, *map(example, operands)]
        if not all(map(is_readable, tensors)) or len({(x.dtype, x.device) for x in tensors}) > 1:
            return False
        if any(getattr(self._values[x], "formula", None) for x in operands):
            return True
        starts = name_of(node) in operations.STARTS and results[0].is_floating_point()
        return starts and self._has_edge_rows(results[0])

    def _has_edge_rows(self, fake: torch.Tensor) -> bool:
        return fake.ndim > 1 and dynamo.hint(fake.shape[0]) in self._edge_counts

    def _is_exposed(self, node: fx.Node) -> bool:
        """Whether the caller or an unknown op gets the tensor, and may ask for its gradient."""
        for user in readers_of(node):
            is_rows = user in self._sites and self._sites[user].table is not node
            if user in self._within_softmax or not (is_rows or user in self._pure):
                return True
            if example(user) is example(node) and self._is_exposed(user):
                return True
        return False

    def _is_overwritten(self, node: fx.Node) -> bool:
        """Whether something that a formula reads may change before its last use."""
        return any(self._writes.is_changed(self._reads[node], node, x) for x in readers_of(node))

    def _lazy(self, node: fx.Node, rows: Rows) -> Value:
        fake = example(node)
        if rows.shape != shape_of(fake):
            raise ValueError(f"a rule for {name_of(node)} gave the shape {rows.shape}")
        origins, only = self._origins[node], rows.only
        if only and only.factor_count == len(only.arrays) == 1 and not is_view(node):
            # The rule has already built it.
            del self._origins[node], self._reads[node]
            return Built(self._xp.like(self._graph.evaluate(rows), fake))

        def build() -> Any:
            self.built.add(node)
            # A view has to share the memory of its base.
            if node not in self._improved or is_view(node):
                return self._as_written(node).array
            with self._noting(origins) as notes:
                array = self._xp.like(self._graph.evaluate(rows), fake)
                notes += ["index_select"] * (rows.has_gathers and not notes)
            return array

        value = Value(rows.shape, self._xp.dtype(fake), build, rows)
        is_repeated = node in self._needed and not rows.is_free
        is_array = is_repeated or self._is_exposed(node) or self._is_overwritten(node)
        if is_array or not self._has_edge_rows(fake):
            array = Built(value.array)
            self._improved.discard(node)
            del self._origins[node], self._reads[node]
            return array
        return value
