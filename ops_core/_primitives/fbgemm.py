"""The integer kernels that FBGEMM's interface needs beyond our own ops."""

from __future__ import annotations

from ops_core._primitive import Operands, Param, Params, Primitive, Spec, widest


class _IntegerCumsum(Primitive):
    name = "integer_cumsum"
    rank = 1
    params = {"exclusive": Param.FLAG, "size": Param.SIZE}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec((params["size"],), operands[0].dtype)]


class _ExpandPermute(Primitive):
    name = "expand_permute"
    rank = 1
    params = {"rows": Param.SIZE}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec((params["rows"],), widest(*operands))]


class _BlockBucketize(Primitive):
    """Results are lengths, indices, and three kinds of row numbers with `numbers` entries."""

    name = "block_bucketize"
    rank = 1
    params = {"buckets": Param.SIZE, "keeps_all_ids": Param.FLAG, "numbers": Param.SIZES}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        indices, offsets = operands[:2]
        lengths = Spec((params["buckets"] * (offsets.shape[-1] - 1),), offsets.dtype)
        sizes = (indices.shape[-1], *params["numbers"])
        return [lengths, *(Spec((size,), indices.dtype) for size in sizes)]


INTEGER_CUMSUM, EXPAND_PERMUTE = _IntegerCumsum(), _ExpandPermute()
BLOCK_BUCKETIZE = _BlockBucketize()
