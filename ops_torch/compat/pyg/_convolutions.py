"""The layers whose message is the source's row, perhaps weighted."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm

import ops_torch
from ops_torch.compat.pyg import _ties
from ops_torch.compat.pyg._dense import applied
from ops_torch.compat.pyg._fused import (
    check_rows,
    fuses,
    pair_of,
    projection_of,
    reductions_of,
    require,
)
from ops_torch.compat.pyg._graphs import Graph, Weighted, graph_of, node_counts

# Any axes before the node axis are a batch of features on the same graph.
_MAX_AXES = 8


def aggregated(layer: Any, table: Tensor, graph: Weighted) -> Tensor:
    """Reduces the weighted rows of `table`, whose first axis is the sources', by target."""
    edges, weights = (graph.edges, graph.weights) if graph.kept is None else (graph.kept, None)
    results = []
    for name in ["sum"] if graph.averages else reductions_of(layer):
        ops = _ties if layer.keeps_ties and name in _ties.EXTREMES else ops_torch
        results.append(ops.gather_reduce(table, edges, weights=weights, reduce=name))
    return results[0] if len(results) == 1 else layer.aggr_module.combine(results)


def _to_save(x: Tensor, *others: Tensor | None) -> Tensor:
    """Copies `x` if our op will save it for backward.

    PyG saves only gathered rows, so callers may write `x += layer(x, ...)`, which would otherwise
    change a saved tensor.
    """
    requires_grad = any(tensor is not None and tensor.requires_grad for tensor in (x, *others))
    return x.clone() if requires_grad and torch.is_grad_enabled() else x


def _propagated(layer: Any, x: Tensor, graph: Weighted) -> Tensor:
    learns_weights = graph.weights is not None and graph.weights.requires_grad
    if learns_weights or any(name in _ties.EXTREMES for name in reductions_of(layer)):
        x = _to_save(x, graph.weights)
    if x.ndim == 2:
        return aggregated(layer, x, graph)
    return aggregated(layer, x.movedim(-2, 0), graph).movedim(0, -2).contiguous()


def _graph_for(layer: Any, x: Tensor, edge_index: Any) -> Graph:
    require(layer.node_dim in (-2, x.ndim - 2), "its nodes are on another axis")
    require(x.ndim == 2 or len(reductions_of(layer)) == 1, "x has a batch, and aggr is a list")
    graph = graph_of(edge_index)
    if graph.is_sparse:
        # Without `fuse`, PyG uses a sparse matrix's values in other ways. With it, PyG reduces by
        # the string `aggr` and not by the module.
        require(layer.fuse, "its aggregation is no sparse product in PyG")
        named = "sum" if layer.aggr == "add" else layer.aggr
        require([named] == reductions_of(layer), "its aggr was changed")
        is_extreme = named in _ties.EXTREMES
        require(
            not (layer.keeps_ties and is_extreme), "a sparse product breaks ties in its own way"
        )
    return graph


def _bipartite(
    layer: Any, x: Any, edge_index: Any, size: Any
) -> tuple[Any, Any, Graph, tuple[int, int]]:
    """The features at each end of `edge_index`, the graph, and the node count at each end."""
    first, second = pair_of(x, _MAX_AXES)
    graph = _graph_for(layer, first, edge_index)
    rows = first.shape[-2], None if second is None else second.shape[-2]
    return first, second, graph, node_counts(layer.flow, edge_index, size, rows)


def _square(layer: Any, x: Any, edge_index: Any) -> Graph:
    check_rows(x, "x", _MAX_AXES)
    graph, nodes = _graph_for(layer, x, edge_index), x.shape[-2]
    node_counts(layer.flow, edge_index, None, (nodes, nodes))
    return graph


def _as_given(layer: Any, x: Any, edge_index: Any, edge_weight: Any) -> Weighted:
    return _square(layer, x, edge_index).as_given(layer.flow, x.shape[-2], x.shape[-2], edge_weight)


def _normalized(
    layer: Any, x: Any, edge_index: Any, edge_weight: Any, improved: bool = False
) -> Weighted:
    """The GCN-normalised graph. A `cached` layer keeps its first one where PyG would."""
    if not layer.normalize:
        return _as_given(layer, x, edge_index, edge_weight)
    if layer._cached_edge_index is None:
        graph, loops = _square(layer, x, edge_index), layer.add_self_loops
        if not layer.cached:
            return graph.normalized(layer.flow, x, edge_weight, loops, improved)
        layer._cached_edge_index = gcn_norm(
            edge_index, edge_weight, x.shape[-2], improved, loops, layer.flow, x.dtype
        )
    require(isinstance(edge_index, Tensor), "edge_index is not a torch.Tensor")
    return _as_given(layer, x, *layer._cached_edge_index)


@fuses(nn.GCNConv)
def gcn(self: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
    graph = _normalized(self, x, edge_index, edge_weight, self.improved)
    out = _propagated(self, applied(self.lin, x), graph)
    return out if self.bias is None else out + self.bias


@fuses(nn.LGConv)
def light_gcn(self: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
    if not self.normalize:
        return _propagated(self, x, _as_given(self, x, edge_index, edge_weight))
    graph = _square(self, x, edge_index).normalized(self.flow, x, edge_weight, loops=False)
    return _propagated(self, x, graph)


@fuses(nn.SGConv)
def simple_gcn(self: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
    if self._cached_x is not None:
        return applied(self.lin, self._cached_x.detach())
    graph = _square(self, x, edge_index).normalized(self.flow, x, edge_weight, self.add_self_loops)
    for _ in range(self.K):
        x = _propagated(self, x, graph)
    if self.cached and self.K > 0:
        self._cached_x = x
    return applied(self.lin, x)


@fuses(nn.APPNP)
def appnp(self: Any, x: Any, edge_index: Any, edge_weight: Any = None) -> Tensor:
    graph, drops = _normalized(self, x, edge_index, edge_weight), self.training and self.dropout > 0
    require(not drops or graph.weights is not None, "there are no weights to drop")
    restart = self.alpha * x
    for _ in range(self.K):
        if drops and graph.weights is not None:
            graph = Weighted(graph.edges, F.dropout(graph.weights, self.dropout))
        x = _propagated(self, x, graph) * (1 - self.alpha) + restart
    return x


@fuses(nn.SAGEConv)
def sage(self: Any, x: Any, edge_index: Any, size: Any = None) -> Tensor:
    first, second, graph, counts = _bipartite(self, x, edge_index, size)
    is_mean = reductions_of(self) == ["mean"] and not (graph.is_sparse or self.project)
    if is_mean and first.requires_grad and first.itemsize > 2:
        edges = graph.averaging(self.flow, *counts, first.dtype)
    else:
        edges = graph.as_given(self.flow, *counts, None)
    if self.project:
        first = applied(self.lin, first).relu()
    out = applied(self.lin_l, _propagated(self, first, edges))
    if self.root_weight and second is not None:
        out = out + applied(self.lin_r, second)
    return F.normalize(out, dim=-1) if self.normalize else out


@fuses(nn.GraphConv)
def graph_conv(
    self: Any, x: Any, edge_index: Any, edge_weight: Any = None, size: Any = None
) -> Tensor:
    first, second, graph, counts = _bipartite(self, x, edge_index, size)
    edges = graph.as_given(self.flow, *counts, edge_weight)
    out = applied(self.lin_rel, _propagated(self, first, edges))
    return out if second is None else out + applied(self.lin_root, second)


def _with_root_features(layer: Any, messages: Tensor, root: Tensor | None) -> Tensor:
    return layer.nn(messages if root is None else torch.addcmul(messages, root, 1 + layer.eps))


@fuses(nn.GINConv)
def gin(self: Any, x: Any, edge_index: Any, size: Any = None) -> Tensor:
    first, second, graph, counts = _bipartite(self, x, edge_index, size)
    edges = graph.as_given(self.flow, *counts, None)
    return _with_root_features(self, _propagated(self, first, edges), second)


@fuses(nn.GINEConv)
def gine(self: Any, x: Any, edge_index: Any, edge_attr: Any = None, size: Any = None) -> Tensor:
    first, second = pair_of(x)
    require(self.node_dim in (-2, 0), "its nodes are on another axis")
    reductions, graph = reductions_of(self), graph_of(edge_index)
    require(reductions in (["sum"], ["mean"]), "its aggregation is not sum or mean")
    table, projection = first, None
    rows = first.shape[0], None if second is None else second.shape[0]
    edges = graph.edges(self.flow, *node_counts(self.flow, edge_index, size, rows))
    count = edges.sources.ids.shape[0]
    if self.lin is None:
        check_rows(edge_attr, "edge_attr")
        require(edge_attr.shape == (count, table.shape[1]), "edge_attr has another shape")
    else:
        projection = projection_of(self.lin, edge_attr, count)
        require(projection.shape[1] == table.shape[1], "x has another width")
        table = table if self.lin.bias is None else table + self.lin.bias
    if table is first:
        table = _to_save(table, edge_attr, projection)
    out = ops_torch.gather_relu_sum(table, edges, edge_rows=edge_attr, projection=projection)
    if reductions == ["mean"]:
        out = out / edges.by_target[1].clamp(min=1)[:, None]
    return _with_root_features(self, out, second)
