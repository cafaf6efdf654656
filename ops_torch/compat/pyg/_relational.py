"""The fused `RGCNConv`.

Messages are first reduced for each (relation, target) pair that has any. One `jagged_matmul` then
multiplies each relation's pairs by that relation's matrix.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch_geometric import nn

import ops_torch
from ops_core._prepared import Edges, Segments
from ops_torch.compat.pyg._convolutions import aggregated
from ops_torch.compat.pyg._fused import check_rows, fuses, reductions_of, require
from ops_torch.compat.pyg._graphs import Weighted, graph_of, node_counts
from ops_torch.compat.pyg._ties import EXTREMES


class _Pairs(NamedTuple):
    edges: Edges  # From the sources to the pairs.
    offsets: Tensor  # The offsets of each relation's pairs.
    targets: Segments


def _pairs(edges: Edges, relations: Tensor, count: int) -> _Pairs:
    require(((relations >= 0) & (relations < count)).all(), "an edge_type is out of range")
    sources, targets = edges.sources.num_segments, max(edges.targets.num_segments, 1)
    keys, places = torch.unique(relations.long() * targets + edges.targets.ids, return_inverse=True)
    return _Pairs(
        ops_torch.prepare_edges(edges.sources.ids, places, sources, len(keys)),
        torch.searchsorted(keys, torch.arange(count + 1, device=keys.device) * targets),
        ops_torch.prepare_segments(keys % targets, edges.targets.num_segments),
    )


def _matrices(layer: Any) -> Tensor:
    """Each relation's matrix as `[relations, in, out]`, with any bases or blocks expanded."""
    if layer.num_bases is not None:
        return torch.tensordot(layer.comp, layer.weight, 1)
    if layer.num_blocks is None:
        return layer.weight
    blocks = torch.diag_embed(layer.weight.permute(0, 2, 3, 1))
    return blocks.permute(0, 3, 1, 4, 2).flatten(3).flatten(1, 2)


@fuses(nn.RGCNConv)
def rgcn(self: Any, x: Any, edge_index: Any, edge_type: Any = None) -> Tensor:
    require(not is_compiling(), "the number of pairs of relation and target depends on the data")
    first, second = x if isinstance(x, tuple) else (x, x)
    if first is None:
        first = torch.arange(self.in_channels_l, device=self.weight.device)
        second = second if isinstance(x, tuple) else first
    require(isinstance(first, Tensor) and isinstance(second, Tensor), "x is not a tensor")
    has_features = second.is_floating_point()
    if has_features:
        check_rows(first, "x")
    else:
        are_ids = first.dtype == torch.int64 and first.ndim == 1
        require(are_ids and self.num_blocks is None, "x is neither features nor node numbers")
    graph, reductions = graph_of(edge_index), reductions_of(self)
    require(
        not graph.is_sparse and len(reductions) == 1, "it needs one aggr and a dense edge_index"
    )
    is_typed = isinstance(edge_type, Tensor) and edge_type.dtype in (torch.int32, torch.int64)
    require(is_typed and edge_type.shape == graph.index.shape[1:], "edge_type has another form")
    counts = node_counts(self.flow, edge_index, None, (len(first), len(second)))
    is_extreme = reductions[0] in EXTREMES
    require(has_features or not (self.keeps_ties and is_extreme), "x is numbers, with a min or max")
    edges = graph.edges(self.flow, *counts)
    pairs = graph.remember(
        counts,
        ("pairs", self.flow, self.num_relations),
        lambda: _pairs(edges, edge_type, self.num_relations),
        edge_type,
    )

    matrices, (reduce,) = _matrices(self), reductions
    if has_features:
        rows = aggregated(self, first, Weighted(pairs.edges))
        rows = ops_torch.jagged_matmul(rows, pairs.offsets, matrices)
    else:
        height = matrices.shape[1]
        # Indexing a range raises for a node that would reach into the next relation's matrix.
        numbers = torch.arange(height, device=first.device)[first][edges.sources.ids]
        picks = edge_type.long() * height + numbers
        rows = ops_torch.gather_reduce(
            matrices.flatten(0, 1), picks, pairs.edges.targets, reduce=reduce
        )
    out = ops_torch.segment_sum(rows, pairs.targets)
    out = out.to(torch.promote_types(out.dtype, torch.get_default_dtype()))
    if self.root is not None:
        out = out + (second @ self.root if has_features else self.root[second])
    return out if self.bias is None else out + self.bias
