from ops_core._ops import sorting as _sorting
from ops_torch._public import public

group_by = public(_sorting.group_by)
invert_permutation = public(_sorting.invert_permutation)
segment_argsort = public(_sorting.segment_argsort)
segment_topk = public(_sorting.segment_topk)
jagged_unique = public(_sorting.jagged_unique)

__all__ = ["group_by", "invert_permutation", "jagged_unique", "segment_argsort", "segment_topk"]
