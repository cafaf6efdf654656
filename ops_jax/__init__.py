"""Fast jagged and segment ops for JAX."""

import importlib as _importlib
import typing as _typing

from ops_core._info import build_info
from ops_core._ops import attention as _attention
from ops_core._ops import edges as _edges
from ops_core._ops import experts as _experts
from ops_core._ops import matmul as _matmul
from ops_core._ops import prepared as _prepared
from ops_core._ops import rectified as _rectified
from ops_core._ops import regroup as _regroup
from ops_core._ops import sorting as _sorting
from ops_core._ops import statistics as _statistics
from ops_core._ops.jagged import joining as _joining
from ops_core._ops.jagged import keyed_select as _keyed_select
from ops_core._ops.jagged import offsets as _offsets
from ops_core._ops.jagged import padding as _padding
from ops_core._ops.jagged import selection as _selection
from ops_core._ops.segment import indexing as _indexing
from ops_core._ops.segment import reductions as _reductions
from ops_core._ops.segment import rowwise as _rowwise
from ops_core._prepared import Edges, Segments
from ops_core._sizes import capacity_for
from ops_jax import _migrations as _migrations
from ops_jax import compat as compat
from ops_jax import embedding as embedding
from ops_jax import platforms as platforms
from ops_jax import sparse as sparse
from ops_jax._accelerate.api import accelerate, explain
from ops_jax._dispatch.export_checks import disabled_export_checks
from ops_jax._faults.errors import check_errors, defer_errors
from ops_jax._jagged import Jagged
from ops_jax._public import public as _make_public
from ops_jax.distributed import jagged_all_to_all

scatter = _make_public(_indexing.scatter)
index_select = _make_public(_indexing.index_select)
keyed_jagged_index_select_dim1 = _make_public(_keyed_select.keyed_jagged_index_select_dim1)
permute_multi_embedding = _make_public(_regroup.permute_multi_embedding)
kt_regroup_arguments = _make_public(_regroup.kt_regroup_arguments)
regroup_keyed_tensor = _make_public(_regroup.regroup_keyed_tensor)

segment_sum = _make_public(_reductions.segment_sum)
segment_prod = _make_public(_reductions.segment_prod)
segment_mean = _make_public(_reductions.segment_mean)
segment_min = _make_public(_reductions.segment_min)
segment_max = _make_public(_reductions.segment_max)
segment_var = _make_public(_reductions.segment_var)
segment_std = _make_public(_reductions.segment_std)
segment_logsumexp = _make_public(_reductions.segment_logsumexp)
segment_reduce = _make_public(_reductions.segment_reduce)
segment_argmin = _make_public(_reductions.segment_argmin)
segment_argmax = _make_public(_reductions.segment_argmax)
segment_softmax = _make_public(_rowwise.segment_softmax)
segment_log_softmax = _make_public(_rowwise.segment_log_softmax)
segment_cumsum = _make_public(_rowwise.segment_cumsum)
segment_broadcast = _make_public(_rowwise.segment_broadcast)
gather_reduce = _make_public(_edges.gather_reduce)
gather_dot = _make_public(_edges.gather_dot)
gather_add = _make_public(_edges.gather_add)
gather_relu_sum = _make_public(_rectified.gather_relu_sum)
gather_relu_dot = _make_public(_rectified.gather_relu_dot)
prepare_segments = _make_public(_prepared.prepare_segments)
prepare_edges = _make_public(_prepared.prepare_edges)

group_by = _make_public(_sorting.group_by)
invert_permutation = _make_public(_sorting.invert_permutation)
segment_argsort = _make_public(_sorting.segment_argsort)
segment_topk = _make_public(_sorting.segment_topk)
segment_quantile = _make_public(_statistics.segment_quantile)
segment_median = _make_public(_statistics.segment_median)
segment_rank = _make_public(_statistics.segment_rank)
jagged_unique = _make_public(_sorting.jagged_unique)

lengths_to_offsets = _make_public(_offsets.lengths_to_offsets)
offsets_to_segment_ids = _make_public(_offsets.offsets_to_segment_ids)
offsets_to_positions = _make_public(_offsets.offsets_to_positions)
jagged_to_padded = _make_public(_padding.jagged_to_padded)
padded_to_jagged = _make_public(_padding.padded_to_jagged)
jagged_select = _make_public(_selection.jagged_select)
jagged_slice = _make_public(_selection.jagged_slice)
jagged_mask = _make_public(_selection.jagged_mask)
jagged_concat = _make_public(_joining.jagged_concat)
jagged_split = _make_public(_joining.jagged_split)

jagged_matmul = _make_public(_matmul.jagged_matmul)
jagged_outer = _make_public(_matmul.jagged_outer)
gated_experts = _make_public(_experts.gated_experts)
jagged_attention = _make_public(_attention.jagged_attention)

if _typing.TYPE_CHECKING:
    from ops_jax import nn as nn
else:

    def __getattr__(name: str) -> object:
        """Imports `nn` on first use, because it needs Flax."""
        if name != "nn":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module("ops_jax.nn")


__all__ = [
    "Edges",
    "Jagged",
    "Segments",
    "accelerate",
    "build_info",
    "capacity_for",
    "check_errors",
    "defer_errors",
    "disabled_export_checks",
    "explain",
    "gated_experts",
    "gather_add",
    "gather_dot",
    "gather_reduce",
    "gather_relu_dot",
    "gather_relu_sum",
    "group_by",
    "index_select",
    "invert_permutation",
    "jagged_all_to_all",
    "jagged_attention",
    "jagged_concat",
    "jagged_mask",
    "jagged_matmul",
    "jagged_outer",
    "jagged_select",
    "jagged_slice",
    "jagged_split",
    "jagged_to_padded",
    "jagged_unique",
    "keyed_jagged_index_select_dim1",
    "kt_regroup_arguments",
    "lengths_to_offsets",
    "offsets_to_positions",
    "offsets_to_segment_ids",
    "padded_to_jagged",
    "permute_multi_embedding",
    "prepare_edges",
    "prepare_segments",
    "regroup_keyed_tensor",
    "scatter",
    "segment_argmax",
    "segment_argmin",
    "segment_argsort",
    "segment_broadcast",
    "segment_cumsum",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_median",
    "segment_min",
    "segment_prod",
    "segment_quantile",
    "segment_rank",
    "segment_reduce",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "segment_topk",
    "segment_var",
]
