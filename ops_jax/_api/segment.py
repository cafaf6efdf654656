from ops_core._ops import gathered, reductions, rowwise
from ops_jax._public import public

segment_sum = public(reductions.segment_sum)
segment_prod = public(reductions.segment_prod)
segment_mean = public(reductions.segment_mean)
segment_min = public(reductions.segment_min)
segment_max = public(reductions.segment_max)
segment_var = public(reductions.segment_var)
segment_std = public(reductions.segment_std)
segment_logsumexp = public(reductions.segment_logsumexp)
segment_reduce = public(reductions.segment_reduce)
segment_argmin = public(reductions.segment_argmin)
segment_argmax = public(reductions.segment_argmax)
segment_softmax = public(rowwise.segment_softmax)
segment_log_softmax = public(rowwise.segment_log_softmax)
segment_cumsum = public(rowwise.segment_cumsum)
segment_broadcast = public(rowwise.segment_broadcast)
gather_reduce = public(gathered.gather_reduce)
gather_dot = public(gathered.gather_dot)

__all__ = [
    "gather_dot",
    "gather_reduce",
    "segment_argmax",
    "segment_argmin",
    "segment_broadcast",
    "segment_cumsum",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_reduce",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "segment_var",
]
