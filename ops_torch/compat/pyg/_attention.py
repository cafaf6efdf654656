"""The layers that weight each message by a softmax over its target's edges."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import EdgeIndex, nn
from torch_geometric.utils import add_self_loops, remove_self_loops

import ops_torch
from ops_torch.compat.pyg._convolutions import aggregated
from ops_torch.compat.pyg._dense import applied, linear
from ops_torch.compat.pyg._fused import fuses, pair_of, projection_of, reductions_of, require
from ops_torch.compat.pyg._graphs import Graph, Weighted, graph_of, node_counts


def _graph_for(layer: Any, edge_index: Any, returns_weights: Any) -> Graph:
    require(len(reductions_of(layer)) == 1 and layer.node_dim == 0, "aggr is a list")
    graph = graph_of(edge_index)
    is_plain = not graph.is_sparse and not isinstance(edge_index, EdgeIndex)
    require(is_plain or not returns_weights, "the weights are asked for in a sparse form")
    return graph


def _may_reorder(layer: Any, edge_attr: Any, returns_weights: Any) -> bool:
    """Whether nothing depends on the edges' order. Dropout does: a seed must drop PyG's edges."""
    return edge_attr is None and not returns_weights and not (layer.training and layer.dropout > 0)


class _LoopedGraph:
    """The edges that GATConv and GATv2Conv attend over, and their features if they have any."""

    def __init__(
        self, layer: Any, x: Any, edge_index: Any, edge_attr: Any, size: Any, returns_weights: Any
    ) -> None:
        first, second = x
        given = self.graph = _graph_for(layer, edge_index, returns_weights)
        rows = first.shape[0], None if second is None else second.shape[0]
        counts = node_counts(layer.flow, edge_index, size, rows)
        if layer.add_self_loops:
            require(size is None or None not in size, "size is not whole")
            loops = rows[0] if rows[1] is None else torch.sym_min(*rows)
            loops = loops if size is None else min(size)
            self.graph = given.with_loops(loops)
        self.edges = self.graph.edges(
            layer.flow, *counts, _may_reorder(layer, edge_attr, returns_weights)
        )
        self.features = self.projection = None
        if edge_attr is None:
            return
        require(isinstance(edge_attr, Tensor) and not given.is_sparse, "edge_attr has no place")
        self.features = edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr
        self.projection = projection_of(layer.lin_edge, self.features, given.index.shape[1])
        if layer.add_self_loops:
            others = remove_self_loops(given.index, self.features)
            self.features = add_self_loops(*others, layer.fill_value, loops)[1]

    def attend(
        self, layer: Any, scores: Tensor, values: Tensor, residual: Any, returns_weights: Any
    ) -> Any:
        weights = _dropped(layer, ops_torch.segment_softmax(scores, self.edges.targets))
        out = _joined_heads(layer, aggregated(layer, values, Weighted(self.edges, weights)))
        if residual is not None:
            out = out + residual
        if layer.bias is not None:
            out = out + layer.bias
        # A copy, as the caller may change it.
        return (out, (self.graph.index.clone(), weights)) if returns_weights else out


def _residual(layer: Any, target_features: Tensor | None) -> Tensor | None:
    """It runs first, as in PyG, so that lazy layers draw the same parameters from a seed."""
    return (
        None
        if target_features is None or layer.res is None
        else applied(layer.res, target_features)
    )


def _dropped(layer: Any, weights: Tensor) -> Tensor:
    return F.dropout(weights, layer.dropout) if layer.training and layer.dropout > 0 else weights


def _in_heads(layer: Any, x: Tensor) -> Tensor:
    return x.unflatten(1, (layer.heads, layer.out_channels))


def _joined_heads(layer: Any, out: Tensor) -> Tensor:
    return out.flatten(1) if layer.concat else out.mean(1)


def _head_scores(x: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
    """Computes `(x * vector).sum(-1)` for each vector, as one matrix product if possible."""
    if torch.is_autocast_enabled(x.device.type) or x.dtype != vectors[0].dtype:
        return tuple((x * vector).sum(-1) for vector in vectors)
    blocks = torch.diag_embed(torch.cat(vectors).mT, dim1=1, dim2=2)
    return linear(x.flatten(1), blocks.flatten(2).flatten(0, 1)).chunk(len(vectors), 1)


@fuses(nn.GATConv)
def gat(
    self: Any,
    x: Any,
    edge_index: Any,
    edge_attr: Any = None,
    size: Any = None,
    return_attention_weights: Any = None,
) -> Any:
    first, second = pair_of(x)
    features = None if self.lin_edge is None else edge_attr
    graph = _LoopedGraph(
        self, (first, second), edge_index, features, size, return_attention_weights
    )
    residual = _residual(self, second)
    left = _in_heads(self, applied(self.lin_src if self.lin is None else self.lin, first))
    if second is None:
        by_source, by_target = *_head_scores(left, self.att_src), None
    elif self.lin is not None and isinstance(x, Tensor):
        by_source, by_target = _head_scores(left, self.att_src, self.att_dst)
    else:
        right = _in_heads(self, applied(self.lin_dst if self.lin is None else self.lin, second))
        by_source, by_target = *_head_scores(left, self.att_src), *_head_scores(right, self.att_dst)
    scores = ops_torch.index_select(by_source, 0, graph.edges.sources)
    if by_target is not None:
        scores = scores + ops_torch.index_select(by_target, 0, graph.edges.targets)
    if graph.projection is not None:
        by_feature = (_in_heads(self, graph.projection) * self.att_edge).sum(-1)
        scores = scores + graph.features @ by_feature
    scores = F.leaky_relu(scores, self.negative_slope)
    return graph.attend(self, scores, left, residual, return_attention_weights)


@fuses(nn.GATv2Conv)
def gat_v2(
    self: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> Any:
    first, second = pair_of(x)
    require(second is not None, "the targets have no features")
    graph = _LoopedGraph(
        self, (first, second), edge_index, edge_attr, None, return_attention_weights
    )
    residual = _residual(self, second)
    left = right = _in_heads(self, applied(self.lin_l, first))
    if not (self.share_weights and isinstance(x, Tensor)):
        right = _in_heads(self, applied(self.lin_r, second))
    scores = ops_torch.gather_relu_dot(
        left,
        graph.edges,
        right,
        self.att[0],
        edge_rows=graph.features,
        projection=None if graph.projection is None else _in_heads(self, graph.projection),
        negative_slope=self.negative_slope,
    )
    return graph.attend(self, scores, left, residual, return_attention_weights)


@fuses(nn.TransformerConv)
def transformer(
    self: Any, x: Any, edge_index: Any, edge_attr: Any = None, return_attention_weights: Any = None
) -> Any:
    first, second = pair_of(x)
    require(second is not None, "the targets have no features")
    returns_weights = isinstance(return_attention_weights, bool)
    graph = _graph_for(self, edge_index, returns_weights)
    rows = first.shape[0], second.shape[0]
    counts = node_counts(self.flow, edge_index, None, rows)
    edges = graph.edges(self.flow, *counts, _may_reorder(self, edge_attr, returns_weights))
    projection = None
    if self.lin_edge is not None or edge_attr is not None:
        require(reductions_of(self) == ["sum"], "it has edge features, and aggr is not sum")
        matrix = projection_of(self.lin_edge, edge_attr, edges.sources.ids.shape[0])
        projection = _in_heads(self, matrix)

    queries = _in_heads(self, applied(self.lin_query, second))
    keys, values = (
        _in_heads(self, applied(self.lin_key, first)),
        _in_heads(self, applied(self.lin_value, first)),
    )
    if projection is not None and torch.is_autocast_enabled(values.device.type):
        edge_attr, projection = edge_attr.to(values.dtype), projection.to(values.dtype)
    # With a negative slope of 1 the ReLU is the identity, so these two ops just add each edge's
    # projected features to its source's row.
    edge_terms: Any = {"edge_rows": edge_attr, "projection": projection, "negative_slope": 1.0}
    if projection is None:
        scores = ops_torch.gather_dot(keys, edges, queries)
    else:
        scores = ops_torch.gather_relu_dot(keys, edges, None, queries, **edge_terms)
    weights = ops_torch.segment_softmax(scores * self.out_channels**-0.5, edges.targets)
    if projection is None:
        out = aggregated(self, values, Weighted(edges, _dropped(self, weights)))
    else:
        out = ops_torch.gather_relu_sum(
            values, edges, weights=_dropped(self, weights), **edge_terms
        )

    out = _joined_heads(self, out)
    if self.root_weight:
        skipped = applied(self.lin_skip, second)
        if self.lin_beta is None:
            out = out + skipped
        else:
            share = applied(self.lin_beta, torch.cat([out, skipped, out - skipped], -1)).sigmoid()
            out = share * skipped + (1 - share) * out
    return (out, (edge_index, weights)) if returns_weights else out
