"""FBGEMM's jagged and sparse ops for JAX, with the names and parameters of `torch.ops.fbgemm`."""

from ops_core._compat.fbgemm import arithmetic as _arithmetic
from ops_core._compat.fbgemm import ids as _ids
from ops_core._compat.fbgemm import padding as _padding
from ops_core._compat.fbgemm import pooled as _pooled
from ops_core._compat.fbgemm import selection as _selection
from ops_core._compat.fbgemm import sequences as _sequences
from ops_core._ops import regroup as _regroup
from ops_core._ops.jagged import keyed_select as _keyed_select
from ops_jax._public import public as _public

keyed_jagged_index_select_dim1 = _public(_keyed_select.keyed_jagged_index_select_dim1, __name__)

permute_multi_embedding = _public(_regroup.permute_multi_embedding, __name__)
kt_regroup_arguments = _public(_regroup.kt_regroup_arguments, __name__)
regroup_keyed_tensor = _public(_regroup.regroup_keyed_tensor, __name__)

segment_sum_csr = _public(_arithmetic.segment_sum_csr, __name__)
jagged_softmax = _public(_arithmetic.jagged_softmax, __name__)
jagged_dense_bmm = _public(_arithmetic.jagged_dense_bmm, __name__)
jagged_jagged_bmm = _public(_arithmetic.jagged_jagged_bmm, __name__)
batched_dense_vec_jagged_2d_mul = _public(_arithmetic.batched_dense_vec_jagged_2d_mul, __name__)

block_bucketize_sparse_features = _public(_ids.block_bucketize_sparse_features, __name__)
jagged_unique_indices = _public(_ids.jagged_unique_indices, __name__)

jagged_to_padded_dense = _public(_padding.jagged_to_padded_dense, __name__)
jagged_1d_to_dense = _public(_padding.jagged_1d_to_dense, __name__)
jagged_2d_to_dense = _public(_padding.jagged_2d_to_dense, __name__)
pack_segments = _public(_padding.pack_segments, __name__)
dense_to_jagged = _public(_padding.dense_to_jagged, __name__)
jagged_dense_elementwise_add = _public(_padding.jagged_dense_elementwise_add, __name__)
jagged_dense_elementwise_add_jagged_output = _public(
    _padding.jagged_dense_elementwise_add_jagged_output, __name__
)
jagged_dense_elementwise_mul = _public(_padding.jagged_dense_elementwise_mul, __name__)

permute_pooled_embs = _public(_pooled.permute_pooled_embs, __name__)

permute_1D_sparse_data = _public(_selection.permute_1D_sparse_data, __name__)
permute_2D_sparse_data = _public(_selection.permute_2D_sparse_data, __name__)
jagged_index_select = _public(_selection.jagged_index_select, __name__)
jagged_slice = _public(_selection.jagged_slice, __name__)
masked_select_jagged_1d = _public(_selection.masked_select_jagged_1d, __name__)

asynchronous_complete_cumsum = _public(_sequences.asynchronous_complete_cumsum, __name__)
asynchronous_inclusive_cumsum = _public(_sequences.asynchronous_inclusive_cumsum, __name__)
asynchronous_exclusive_cumsum = _public(_sequences.asynchronous_exclusive_cumsum, __name__)
offsets_range = _public(_sequences.offsets_range, __name__)
lengths_range = _public(_sequences.lengths_range, __name__)
invert_permute = _public(_sequences.invert_permute, __name__)
expand_into_jagged_permute = _public(_sequences.expand_into_jagged_permute, __name__)

__all__ = [
    "asynchronous_complete_cumsum",
    "asynchronous_exclusive_cumsum",
    "asynchronous_inclusive_cumsum",
    "batched_dense_vec_jagged_2d_mul",
    "block_bucketize_sparse_features",
    "dense_to_jagged",
    "expand_into_jagged_permute",
    "invert_permute",
    "jagged_1d_to_dense",
    "jagged_2d_to_dense",
    "jagged_dense_bmm",
    "jagged_dense_elementwise_add",
    "jagged_dense_elementwise_add_jagged_output",
    "jagged_dense_elementwise_mul",
    "jagged_index_select",
    "jagged_jagged_bmm",
    "jagged_slice",
    "jagged_softmax",
    "jagged_to_padded_dense",
    "jagged_unique_indices",
    "keyed_jagged_index_select_dim1",
    "kt_regroup_arguments",
    "lengths_range",
    "masked_select_jagged_1d",
    "offsets_range",
    "pack_segments",
    "permute_1D_sparse_data",
    "permute_2D_sparse_data",
    "permute_multi_embedding",
    "permute_pooled_embs",
    "regroup_keyed_tensor",
    "segment_sum_csr",
]
