from ops_core._ops import joining as _joining
from ops_core._ops import offsets as _offsets
from ops_core._ops import padding as _padding
from ops_core._ops import selection as _selection
from ops_jax._public import public

lengths_to_offsets = public(_offsets.lengths_to_offsets)
offsets_to_segment_ids = public(_offsets.offsets_to_segment_ids)
offsets_to_positions = public(_offsets.offsets_to_positions)
jagged_to_padded = public(_padding.jagged_to_padded)
padded_to_jagged = public(_padding.padded_to_jagged)
jagged_select = public(_selection.jagged_select)
jagged_slice = public(_selection.jagged_slice)
jagged_mask = public(_selection.jagged_mask)
jagged_concat = public(_joining.jagged_concat)
jagged_split = public(_joining.jagged_split)

__all__ = [
    "jagged_concat",
    "jagged_mask",
    "jagged_select",
    "jagged_slice",
    "jagged_split",
    "jagged_to_padded",
    "lengths_to_offsets",
    "offsets_to_positions",
    "offsets_to_segment_ids",
    "padded_to_jagged",
]
