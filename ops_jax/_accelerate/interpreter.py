"""Runs a program's steps on lazy values, under a trace that records what comes of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp

from ops_core._rewriting import kernels, sums
from ops_core._rewriting.graph import Graph
from ops_core._rewriting.values import Gather, Ids, Rows, Term, Value
from ops_jax._accelerate import grouped, indexing
from ops_jax._accelerate.primitives import READERS
from ops_jax._accelerate.program import Node, Program, Step
from ops_jax._backend import JAX
from ops_jax._dispatch.axes import fit_tangent

Run = Callable[..., Sequence[Any]]


def why_unreadable(step: Step) -> str | None:
    """Why no rule may apply to a step, from the types of its arrays."""
    avals = [x.aval for x in (*step.inputs, *step.outputs)]
    if not all(isinstance(x, jax.core.ShapedArray) for x in avals):
        return "it is not on plain arrays"
    if not all(isinstance(n, int) for x in avals for n in x.shape):
        return "its sizes are symbolic"
    if any(x.size == 0 for x in avals):
        return "it is too small to gain"
    if any(x.aval.weak_type for x in step.outputs):
        return "its result is weakly typed"
    meshes = {x.sharding.mesh for x in avals}
    if any(n > 1 and name not in x.manual_axes for x in meshes for name, n in x.shape.items()):
        return "its arrays may be sharded, and our kernels would gather them"
    if any(x.manual_axis_type.unreduced or x.manual_axis_type.reduced for x in avals):
        return "its arrays are partial sums"
    return None


class Interpreter:
    """One pass over a program.

    Args:
        sites: The gathers, scatters and grouped products that are worth rewriting.
        calls: How to run the steps whose inner programs were rewritten.
        needed: The arrays that an earlier pass had to build. Their formulas would only repeat work.
    """

    def __init__(
        self, sites: Collection[Step], calls: Mapping[Step, Run], needed: Collection[Node] = ()
    ) -> None:
        self._sites, self._calls, self._needed = sites, calls, needed
        self._edge_counts = {indexing.rows_of(x).shape[0] for x in sites if indexing.is_indexing(x)}
        self._graph = Graph(JAX, indexing.PlainIndexing())
        self._values: dict[Node, Value] = {}
        self._ids: dict[tuple[Node, int], Ids] = {}
        # For each formula, the gathers that it holds.
        self._origins: dict[Node, set[Step]] = {}
        # Formulas that are cheaper to evaluate than the steps that they came from.
        self._improved: set[Node] = set()
        self._current: Step | None = None
        # Each array that was built though it had a formula, and the step that needed it.
        self.built: dict[Node, Step | None] = {}
        self.notes: dict[Step, list[str]] = {}

    def run(self, program: Program, *arguments: Any) -> list[Any]:
        self._values = {x: _known(x, y) for x, y in zip(program.inputs, arguments)}
        for step in program.steps:
            self._current = step
            results = self._rewritten(step) or self._as_written(step)
            self._values.update(zip(step.outputs, results))
        self._current = None
        return [self._value(x).array for x in program.outputs]

    def _value(self, node: Node) -> Value:
        if node not in self._values:
            self._values[node] = _known(node, node.constant)
        return self._values[node]

    def _operand(self, node: Node) -> Value:
        """A value for the rules, which need a literal to be an array."""
        if node.constant is None or not isinstance(node.aval, jax.core.ShapedArray):
            return self._value(node)
        return Value(node.aval.shape, node.aval.dtype.name, lambda: jnp.asarray(node.constant))

    def _as_written(self, step: Step) -> list[Value]:
        results = self._calls.get(step, step.bind)(*(self._value(x).array for x in step.inputs))
        return list(map(_known, step.outputs, results))

    @contextmanager
    def _noting(self, step: Step, sites: Collection[Step]) -> Iterator[list[str]]:
        """Credits the rewrites within this context to `sites`."""
        notes: list[str] = []
        outer, self._graph.notes = self._graph.notes, notes
        with step.context():
            yield notes
        self._graph.notes = outer
        for site in sites if notes else ():
            self.notes.setdefault(site, []).extend(notes)

    def _rewritten(self, step: Step) -> list[Value] | None:
        operands, is_site = list(map(self._operand, step.inputs)), step in self._sites
        if not (is_site or self._is_on_edges(step, operands)):
            return None
        origins = {site for x in step.inputs for site in self._origins.get(x, ())}
        origins |= {step} if is_site else set()
        with self._noting(step, origins) as notes:
            read = (
                self._read_site if is_site else functools.partial(READERS[step.name], self._graph)
            )
            found = read(step, operands)
        as_written = functools.cache(lambda: self._as_written(step))
        if found is None and _reshapes_rows(step) and operands[0].has_gathers:
            # This has no formula, but a sum by segment can still look through it.
            self._origins[step.outputs[0]] = origins
            shape = step.outputs[0].aval.shape
            return [Value(shape, operands[0].dtype, lambda: as_written()[0].array)]
        if found is None:
            return None
        # A slice of a product needs only its own columns of the matrix.
        is_cut = step.name in ("slice", "split") and _is_projection(operands[0].rows)
        follows = step.name not in ("mul", "div", "concatenate", "gather")
        if notes or is_cut or (follows and not self._improved.isdisjoint(step.inputs)):
            self._improved.update(step.outputs)
        formulas = [found] if isinstance(found, Rows) else found
        return [self._lazy(step, i, x, origins, as_written) for i, x in enumerate(formulas)]

    def _is_on_edges(self, step: Step, operands: Sequence[Value]) -> bool:
        if step.name not in READERS or not step.outputs or why_unreadable(step):
            return False
        if any(x.formula for x in operands):
            return True
        shape = step.outputs[0].aval.shape
        starts = step.name in ("broadcast_in_dim", "dot_general")
        return starts and len(shape) > 1 and shape[0] in self._edge_counts

    def _lazy(
        self, step: Step, i: int, rows: Rows, origins: set[Step], as_written: Callable[[], Any]
    ) -> Value:
        node = step.outputs[i]
        if node.aval.ndim and rows.shape != node.aval.shape:
            raise ValueError(f"a rule for {step.name} gave the shape {rows.shape}")

        def build() -> Any:
            self.built[node] = self._current
            if node not in self._improved:
                return as_written()[i].array
            if not node.aval.ndim:
                return fit_tangent(rows.terms[0].arrays[0], node.aval)
            with self._noting(step, origins):
                return fit_tangent(self._graph.evaluate(rows), node.aval)

        value = Value(node.aval.shape, node.aval.dtype.name, build, rows)
        is_edges = node.aval.ndim > 1 and node.aval.shape[0] in self._edge_counts
        if not is_edges or (node in self._needed and not rows.is_free):
            result = _known(node, value.array)
            self._improved.discard(node)
            return result
        self._origins[node] = origins if rows.has_gathers else set()
        return value

    def _read_site(self, step: Step, operands: Sequence[Value]) -> Rows | None:
        graph = self._graph
        if step.name == grouped.NAME:
            graph.notes.append(str(grouped.kind(step)))
            return Rows.of_array(grouped.multiply(step, *(x.array for x in operands)))
        table, indices = operands[0].array, operands[1].array
        key = step.inputs[1], table.shape[0]
        if key not in self._ids:
            self._ids[key] = indexing.in_range(indices, table.shape[0])
        ids = self._ids[key]
        if step.name == "gather":
            gather = Gather(ids, indexing.with_extra_rows(step, table, indices))
            return Rows.of(Term(step.outputs[0].aval.shape, (gather,)))
        if reduce := indexing.EXTREMES.get(step.name):
            out = kernels.segment_extreme(graph, operands[2], ids, table, reduce)[:-2]
            # In JAX a NaN equals no update, so none of them gets its gradient.
            return Rows.of_array(jnp.where(jnp.isnan(out), jax.lax.stop_gradient(out), out))
        by_segment = sums.segment_sum(graph, self._before_reshape(step.inputs[2]), ids)
        if by_segment is None:
            return None
        rows, extra = jax.lax.split(by_segment.reshape((-1, *table.shape[1:])), (len(table), 2))
        return Rows.of_array(indexing.add_extra_rows(step, indices, table + rows, extra))

    def _before_reshape(self, node: Node) -> Value:
        value = self._operand(node)
        if value.formula is None and node.step and _reshapes_rows(node.step):
            return self._operand(node.step.inputs[0])
        return value


def _reshapes_rows(step: Step) -> bool:
    if step.name != "reshape" or step.params["dimensions"] is not None:
        return False
    return step.inputs[0].aval.shape[:1] == step.outputs[0].aval.shape[:1]


def _is_projection(rows: Rows) -> bool:
    return any(term.projection for term in rows.terms)


def _known(node: Node, array: Any) -> Value:
    aval = node.aval
    return Value(getattr(aval, "shape", ()), str(getattr(aval, "dtype", "")), lambda: array)
