from ops_core._info import build_info
from ops_core._ops import indexing as _indexing
from ops_core._ops import keyed_select as _keyed_select
from ops_core._ops import regroup as _regroup
from ops_jax._public import public

scatter = public(_indexing.scatter)
index_select = public(_indexing.index_select)
keyed_jagged_index_select_dim1 = public(_keyed_select.keyed_jagged_index_select_dim1)
permute_multi_embedding = public(_regroup.permute_multi_embedding)
kt_regroup_arguments = public(_regroup.kt_regroup_arguments)
regroup_keyed_tensor = public(_regroup.regroup_keyed_tensor)

__all__ = [
    "build_info",
    "index_select",
    "keyed_jagged_index_select_dim1",
    "kt_regroup_arguments",
    "permute_multi_embedding",
    "regroup_keyed_tensor",
    "scatter",
]
