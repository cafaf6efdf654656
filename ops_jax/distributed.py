"""Ops on rows that are split across the devices of a mesh axis, inside `jax.shard_map`."""

from ops_core._distributed import edges as _edges
from ops_core._distributed import exchange as _exchange
from ops_core._distributed import segment as _segments
from ops_core._distributed import tables as _tables
from ops_jax._group import ACROSS as _ACROSS
from ops_jax._group import public as _public

segment_sum = _public(_segments.segment_sum)
segment_mean = _public(_segments.segment_mean)
segment_min = _public(_segments.segment_min)
segment_max = _public(_segments.segment_max)
segment_softmax = _public(_segments.segment_softmax)
gather_reduce = _public(_edges.gather_reduce)
jagged_all_to_all = _public(_exchange.jagged_all_to_all)


class Sharding(_tables.Sharding):
    __doc__, _xp, _word = _tables.Sharding.__doc__, _ACROSS, "uint32"


__all__ = [
    "Sharding",
    "gather_reduce",
    "jagged_all_to_all",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_softmax",
    "segment_sum",
]
