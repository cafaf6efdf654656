"""An aggregation for PyTorch Geometric's `aggr=`."""

from ops_torch._integrations.pyg import SegmentAggregation

__all__ = ["SegmentAggregation"]
