"""The integer kernels that FBGEMM's interface needs beyond our own ops."""

from __future__ import annotations

from ops_core._declaration import (
    OFF,
    SIZE,
    SIZES,
    VECTOR,
    Call,
    Spec,
)
from ops_core._primitive import (
    Primitive,
    widest,
)


class _IntegerCumsum(Primitive):
    name = "integer_cumsum"
    operands = {"terms": VECTOR}
    outputs = {"out": VECTOR}
    params = {"exclusive": OFF, "size": SIZE}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.size,), call.terms.dtype)]


class _ExpandPermute(Primitive):
    name = "expand_permute"
    operands = dict.fromkeys(("permute", "input_offsets", "output_offsets"), VECTOR)
    outputs = {"out": VECTOR}
    params = {"rows": SIZE}

    def results(self, call: Call) -> list[Spec]:
        return [Spec((call.rows,), widest(call.permute, call.input_offsets, call.output_offsets))]


class _BlockBucketize(Primitive):
    """The last three results are row numbers, with `numbers` entries."""

    name = "block_bucketize"
    operands = dict.fromkeys(
        (
            "indices",
            "offsets",
            "block_sizes",
            "feature_offsets",
            "total_blocks",
            "keeps_ids",
            "boundaries",
            "boundary_offsets",
        ),
        VECTOR,
    )
    outputs = dict.fromkeys(
        ("out_lengths", "out_indices", "origins", "positions", "destinations"), VECTOR
    )
    params = {"buckets": SIZE, "keeps_all_ids": OFF, "numbers": SIZES}

    def results(self, call: Call) -> list[Spec]:
        indices, offsets = call.indices, call.offsets
        lengths = Spec((call.buckets * (offsets.shape[-1] - 1),), offsets.dtype)
        sizes = (indices.shape[-1], *call.numbers)
        return [lengths, *(Spec((size,), indices.dtype) for size in sizes)]


INTEGER_CUMSUM, EXPAND_PERMUTE = _IntegerCumsum(), _ExpandPermute()
BLOCK_BUCKETIZE = _BlockBucketize()
