"""The functions of torch_scatter for torch, with its names, parameters and conventions."""

from ops_core._compat.torch_scatter import composite as _composite
from ops_core._compat.torch_scatter import scatter as _scatter
from ops_core._compat.torch_scatter import segment as _segment
from ops_torch._public import public as _public

scatter = _public(_scatter.scatter, __name__)
scatter_sum = _public(_scatter.scatter_sum, __name__)
scatter_add = _public(_scatter.scatter_add, __name__)
scatter_mul = _public(_scatter.scatter_mul, __name__)
scatter_mean = _public(_scatter.scatter_mean, __name__)
scatter_min = _public(_scatter.scatter_min, __name__)
scatter_max = _public(_scatter.scatter_max, __name__)

scatter_std = _public(_composite.scatter_std, __name__)
scatter_logsumexp = _public(_composite.scatter_logsumexp, __name__)
scatter_softmax = _public(_composite.scatter_softmax, __name__)
scatter_log_softmax = _public(_composite.scatter_log_softmax, __name__)

segment_coo = _public(_segment.segment_coo, __name__)
segment_sum_coo = _public(_segment.segment_sum_coo, __name__)
segment_add_coo = _public(_segment.segment_add_coo, __name__)
segment_mean_coo = _public(_segment.segment_mean_coo, __name__)
segment_min_coo = _public(_segment.segment_min_coo, __name__)
segment_max_coo = _public(_segment.segment_max_coo, __name__)
segment_csr = _public(_segment.segment_csr, __name__)
segment_sum_csr = _public(_segment.segment_sum_csr, __name__)
segment_add_csr = _public(_segment.segment_add_csr, __name__)
segment_mean_csr = _public(_segment.segment_mean_csr, __name__)
segment_min_csr = _public(_segment.segment_min_csr, __name__)
segment_max_csr = _public(_segment.segment_max_csr, __name__)
gather_coo = _public(_segment.gather_coo, __name__)
gather_csr = _public(_segment.gather_csr, __name__)

__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]
