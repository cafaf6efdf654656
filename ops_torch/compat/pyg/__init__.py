"""PyTorch Geometric on our kernels: whole models, and an aggregation for `aggr=`."""

from ops_torch.compat.pyg._aggregation import SegmentAggregation

# These private names are imported because pickled models refer to them by this module's path.
from ops_torch.compat.pyg._fused import _new_fused  # noqa: F401
from ops_torch.compat.pyg._models import accelerate, fusion_report
from ops_torch.compat.pyg._pooling import (  # noqa: F401
    _global_add_pool,
    _global_max_pool,
    _global_max_pool_with_ties,
    _global_mean_pool,
)

__all__ = ["SegmentAggregation", "accelerate", "fusion_report"]
