"""Sorting rows by segment and by value."""

from __future__ import annotations

from collections.abc import Sequence

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._keys import KEY_PARAMS, Keys
from ops_core._primitive import (
    Derivatives,
    Node,
    Operands,
    Param,
    Params,
    Primitive,
    Reads,
    Spec,
    Wanted,
)
from ops_core._primitives import reduce


class _GroupBy(Primitive):
    name = "group_by"
    rank = 1
    params = KEY_PARAMS | {"segments": Param.SIZE}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        ids = operands[0]
        return [Spec((ids.shape[-1],), ids.dtype), Spec((params["segments"] + 1,), ids.dtype)]


class _InvertPermutation(Primitive):
    name = "invert_permutation"
    rank = 1
    params = {"name": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec((operands[0].shape[-1],), operands[0].dtype)]


class _SegmentArgsort(Primitive):
    name = "segment_argsort"
    rank = 1
    params = KEY_PARAMS | {"segments": Param.SIZE, "descending": Param.FLAG}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        data, keys = operands
        return [Spec((data.shape[-1],), keys.dtype)]


def _flat(x: Tensor) -> Tensor:
    """[S, k] as [S * k]."""
    return x.reshape((*x.shape[:-2], x.shape[-2] * x.shape[-1]))


class _SegmentTopk(Primitive):
    name = "segment_topk"
    rank = 1
    params = KEY_PARAMS | {
        "segments": Param.SIZE,
        "k": Param.SIZE,
        "largest": Param.FLAG,
        "fill": Param.FILL,
    }

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        return [Spec((params["segments"], params["k"]), x.dtype) for x in operands]

    def reads(self, params: Params) -> Reads:
        return Reads(operands=False, results=True)

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        winners = Keys(_flat(node.results[1]), "ids", "segment_topk: rows")
        rows = node.operands[0].shape[-1]
        return [reduce.sum_rows(xp, _flat(cotangents[0])[..., None], winners, rows)[..., 0]]

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        tangent: Tensor = tangents[0]
        rows = node.results[1]
        winners = Keys(_flat(rows), "ids", "segment_topk: rows")
        picked = reduce.gather_rows(xp, tangent[..., None], winners, winners.array.shape[-1])
        return [picked.reshape((*picked.shape[:-2], *rows.shape[-2:]))]


class _JaggedUnique(Primitive):
    name = "jagged_unique"
    rank = 1
    params = KEY_PARAMS | {"capacity": Param.SIZE, "capacity_name": Param.TEXT}

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        values, offsets = operands
        return [
            Spec((params["capacity"],), values.dtype),
            Spec((offsets.shape[-1],), offsets.dtype),
            Spec((values.shape[-1],), offsets.dtype),
        ]


GROUP_BY, INVERT_PERMUTATION = _GroupBy(), _InvertPermutation()
SEGMENT_ARGSORT, SEGMENT_TOPK, JAGGED_UNIQUE = _SegmentArgsort(), _SegmentTopk(), _JaggedUnique()


def group_rows(xp: AnyBackend, ids: Keys, segments: Size) -> Sequence[Tensor]:
    """(order [N], offsets [segments + 1]): a stable sort by id, with slack last."""
    return xp.bind(GROUP_BY, ids.array, keys=ids.kind, keys_name=ids.name, segments=segments)


def invert(xp: AnyBackend, order: Tensor, name: str) -> Tensor:
    return xp.bind(INVERT_PERMUTATION, order, name=name)[0]
