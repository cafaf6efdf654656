"""Caches what is computed from an `edge_index`, while that tensor lives and is unchanged."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils.weak import WeakTensorKeyDictionary
from torch_geometric import EdgeIndex
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, remove_self_loops, to_edge_index

import ops_torch
from ops_core._ops.prepared import prepare_edges, with_weights
from ops_core._prepared import Edges
from ops_core._primitive import Primitive
from ops_torch import _private
from ops_torch._accelerate.ids import prepared_for
from ops_torch._backend import TORCH, TorchBackend
from ops_torch.compat.pyg._fused import Unfused, check_device, require

_T = TypeVar("_T")
# One `edge_index` may be used with many node counts, each of which costs a whole graph's memory.
_MAX_SIZES = 4
# From this many edges, their scores no longer fit the cache in which random reads are cheap.
_MIN_REORDERED = 2**16


class Weighted(NamedTuple):
    """Edges with their weights. If those are constant, `kept` has a sorted copy of them too."""

    edges: Edges
    weights: Tensor | None = None
    kept: Edges | None = None
    averages: bool = False  # Whether a sum with these weights is the mean.


def _parts(x: Tensor) -> tuple[Tensor, ...]:
    if x.layout == torch.strided:
        return (x,)
    if x.layout == torch.sparse_coo:
        return x.indices(), x.values()
    if x.layout == torch.sparse_csr:
        return x.crow_indices(), x.col_indices(), x.values()
    return x.ccol_indices(), x.row_indices(), x.values()


class _Snapshot:
    """A copy of a tensor, which notices a change to the original without keeping it alive."""

    def __init__(self, x: Tensor) -> None:
        with torch.inference_mode(False):  # A later call may have to save it for backward.
            self.copy = x.detach().clone()

    def matches(self, x: Tensor) -> bool:
        saved = self.copy
        if (x.shape, x.dtype, x.device, x.layout) != (
            saved.shape,
            saved.dtype,
            saved.device,
            saved.layout,
        ):
            return False
        # Comparing values makes a GPU wait. The version counter would not, but it misses writes
        # through `.data`.
        return all(map(torch.equal, _parts(x), _parts(saved)))


def _is_constant(x: Tensor) -> bool:
    """Whether results that are computed from `x` now can be cached for later calls."""
    return not (
        is_compiling()
        or x.requires_grad
        or type(x) not in (Tensor, torch.nn.Parameter)
        or x.is_meta
        or _private.is_traced_or_transformed()
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


class _Remembering(TorchBackend):
    """Compiled code has no `Graph` from an earlier call, so an op remembers its prepared edges."""

    def __init__(self, owner: Tensor, place: str) -> None:
        self._owner, self._place = owner, place

    def bind(self, primitive: Primitive, /, **given: Any) -> Sequence[Any]:
        ends, sizes = (given["source"], given["target"]), (given["sources"], given["targets"])
        arrays = [end.array for end in ends]
        return prepared_for(self._owner, self._place, *arrays, *sizes, "strict", given["dtype"])


class Graph:
    """An `edge_index`, or a sparse matrix with a row for each target."""

    def __init__(self, given: Tensor, remembers: bool, origin: Tensor | None = None) -> None:
        self.given, self.is_sparse = given, given.layout != torch.strided
        # The tensor that this one was derived from, as by adding self-loops.
        self._origin = origin
        self._remembers = remembers
        # Cached results by (sources, targets), with the most recently used size last.
        self._known: dict[tuple[int, ...], dict[Hashable, tuple[_Snapshot | None, Any]]] = {}

    def _can_remember(self, also: Tensor | None) -> bool:
        return self._remembers and (also is None or _is_constant(also))

    def remember(
        self,
        size: tuple[int, ...],
        key: Hashable,
        make: Callable[[], _T],
        also: Tensor | None = None,
    ) -> _T:
        """Returns `make()`, cached by `size`, `key` and the values of the tensor `also`."""
        if not self._can_remember(also):
            return make()
        known = self._known[size] = self._known.pop(size, {})
        for stale in list(self._known)[:-_MAX_SIZES]:
            self._known.pop(stale, None)
        key = key, also is None
        snapshot, value = known.get(key, (None, None))
        if value is None or (snapshot and also is not None and not snapshot.matches(also)):
            with torch.inference_mode(False):
                value = make()
            known[key] = None if also is None else _Snapshot(also), value
        return value

    def _derived(self, nodes: int, key: Hashable, make: Callable[[], Tensor]) -> Graph:
        return self.remember(
            (nodes, nodes), key, lambda: Graph(make(), self._remembers, self.given)
        )

    @property
    def index(self) -> Tensor:
        if not self.is_sparse:
            return self.given
        size = self.given.shape[1], self.given.shape[0]
        return self.remember(size, "index", lambda: to_edge_index(self.given)[0].flip(0))

    @property
    def values(self) -> Tensor:
        return self.given.values()

    def with_loops(self, nodes: int) -> Graph:
        """The graph with its self-loops removed, and then one loop appended for each node."""
        return self._derived(
            nodes,
            "loops",
            lambda: add_self_loops(remove_self_loops(self.given)[0], num_nodes=nodes)[0],
        )

    def edges(self, flow: str, sources: int, targets: int, may_reorder: bool = False) -> Edges:
        """The prepared edges. With `may_reorder`, those of a large graph are sorted by target.

        Arrays with a row for each edge are then read in order by every pass but one.
        """
        reorders = may_reorder and self._remembers and self.index.shape[1] >= _MIN_REORDERED

        def prepare() -> Edges:
            first, second = self.index.unbind()
            ends = (first, second) if flow == "source_to_target" else (second, first)
            if is_dynamo_compiling() and not _private.is_exporting():
                owner = self.given if self._origin is None else self._origin
                xp = _Remembering(owner, f"{flow}, {self._origin is None}")
                return prepare_edges(xp, ends[0], ends[1], sources, targets, strict=True)
            try:
                if reorders:
                    order = ops_torch.group_by(ends[1], targets)[0]
                    ends = ends[0].index_select(0, order), ends[1].index_select(0, order)
                return ops_torch.prepare_edges(*ends, sources, targets, strict=True)
            except ValueError as error:
                # On a GPU the error may belong to an earlier call, so it must not be swallowed.
                if first.is_cuda:
                    raise
                raise Unfused(str(error)) from None  # PyG then raises its own error.

        if self.is_sparse:
            require(flow == "source_to_target", "a sparse matrix needs the default flow")
            require(self.given.shape == (targets, sources), "the matrix does not fit the nodes")
        return self.remember((sources, targets), (flow, reorders), prepare)

    def weighted(
        self,
        flow: str,
        sources: int,
        targets: int,
        make: Callable[[Edges], Tensor],
        key: Hashable,
        also: Tensor | None,
    ) -> Weighted:
        edges = self.edges(flow, sources, targets)
        if not self._can_remember(also):
            return Weighted(edges, make(edges))

        def keep() -> Weighted:
            weights = make(edges)
            return Weighted(edges, weights, with_weights(TORCH, edges, weights))

        return self.remember((sources, targets), (flow, key), keep, also)

    def as_given(self, flow: str, sources: int, targets: int, weights: Tensor | None) -> Weighted:
        """The edges with the caller's `weights`, or for a sparse matrix with its values."""
        if self.is_sparse:
            return self.weighted(flow, sources, targets, lambda _: self.values, "values", None)
        if weights is None:
            return Weighted(self.edges(flow, sources, targets))
        flat = self.checked_weights(weights)
        return self.weighted(flow, sources, targets, lambda _: flat.clone(), "given", weights)

    def averaging(self, flow: str, sources: int, targets: int, dtype: torch.dtype) -> Weighted:
        """Expresses a mean as a weighted sum, which saves its gradient a pass over the nodes."""

        def make(edges: Edges) -> Tensor:
            return edges.by_target[1].to(dtype).reciprocal().index_select(0, edges.targets.ids)

        graph = self.weighted(flow, sources, targets, make, ("mean", dtype), None)
        return Weighted(*graph[:3], averages=True)

    def checked_weights(self, weights: Any) -> Tensor:
        count = self.given.shape[1]
        fits = isinstance(weights, Tensor) and weights.shape in ((count,), (count, 1))
        require(fits and weights.is_floating_point(), "edge_weight is not a float for each edge")
        return weights.reshape(count)

    def normalized(
        self, flow: str, x: Tensor, weights: Tensor | None, loops: bool, improved: bool = False
    ) -> Weighted:
        """The edges with the weights of PyG's `gcn_norm`."""
        nodes, dtype = x.shape[-2], x.dtype
        options = nodes, improved, loops, flow, dtype
        if self.is_sparse:
            matrix = self._derived(nodes, options, lambda: gcn_norm(self.given, None, *options)[0])
            return matrix.as_given(flow, nodes, nodes, None)
        if weights is not None:
            require(self.checked_weights(weights).shape == weights.shape, "edge_weight is not 1-D")

        def make(edges: Edges) -> Tensor:
            if weights is not None:
                return gcn_norm(self.given, weights, *options)[1]
            degrees = edges.by_target[1]
            scales = degrees.to(dtype).rsqrt().masked_fill(degrees == 0, 0)
            sources, targets = edges.sources.ids, edges.targets.ids
            return scales.index_select(0, sources) * scales.index_select(0, targets)

        graph = self.with_loops(nodes) if loops else self
        return graph.weighted(flow, nodes, nodes, make, options, weights)


_GRAPHS = WeakTensorKeyDictionary()
_SPARSE_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def graph_of(edge_index: Any) -> Graph:
    given = edge_index.as_tensor() if isinstance(edge_index, EdgeIndex) else edge_index
    require(isinstance(given, Tensor), "edge_index is not a torch.Tensor")
    check_device(given.device)
    if given.layout == torch.strided:
        is_index = given.ndim == 2 and given.dtype in (torch.int32, torch.int64)
        require(is_index and given.shape[0] == 2, "edge_index is not [2, N] of int32 or int64")
    else:
        is_plain = given.layout in _SPARSE_LAYOUTS and given.ndim == 2 and not given.dense_dim()
        require(is_plain and given.is_floating_point(), "the matrix is not a plain one of floats")
        require(not given.is_sparse or given.is_coalesced(), "the matrix is not coalesced")
        require(_is_constant(given), "the matrix is traced, or needs a gradient")
    if not _is_constant(given):
        return Graph(given, remembers=False)
    snapshot, graph = _GRAPHS.get(given, (None, None))
    if snapshot is None or not snapshot.matches(given):
        snapshot = _Snapshot(given)
        graph = Graph(snapshot.copy, remembers=True)
        _GRAPHS[given] = snapshot, graph
    return graph


def node_counts(flow: str, edge_index: Any, size: Any, rows: tuple[Any, Any]) -> tuple[int, int]:
    """The numbers of sources and targets, given their features' row counts, which may be None."""
    if isinstance(edge_index, EdgeIndex):
        size = edge_index.sparse_size()
    elif edge_index.layout != torch.strided:
        size = edge_index.shape[1], edge_index.shape[0]
    counts: list[Any] = []
    for stated, feature_rows in zip((None, None) if size is None else size, rows):
        require(
            stated is None or feature_rows is None or stated == feature_rows,
            "size does not fit the nodes",
        )
        counts.append(stated if feature_rows is None else feature_rows)
    sources, targets = counts[0], counts[0] if counts[1] is None else counts[1]
    require(flow == "source_to_target" or sources == targets, "flow is reversed between two sets")
    return sources, targets
