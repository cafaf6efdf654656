"""Attention within segments, and its fused backward pass."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

from ops_core._backend import AnyBackend
from ops_core._declaration import OFF, TEXT, VECTOR, Call, Layout, Operand, Param, Spec, Type
from ops_core._primitive import ByOperand, Derivatives, Primitive, Reads, Wanted

_HEADS = Operand(3, Layout.ROWS)
_PACKED = Operand(3)


class _FirstOrderOnly(Primitive):
    operands = {"q": _HEADS, "k": _HEADS, "v": _HEADS, "offsets": VECTOR, "kv_offsets": VECTOR}
    params = {
        "causal": OFF,
        "silu": OFF,
        "scale": Param(Type.SCALAR, None),
        "name": TEXT,
        "kv_name": TEXT,
    }

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        _refuse("forward-mode")

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        _refuse("second")


def _refuse(kind: str) -> NoReturn:
    raise NotImplementedError(
        f"jagged_attention has no {kind} derivative; it offers reverse mode, to first order"
    )


class _JaggedAttention(_FirstOrderOnly):
    """The softmax's `norms` are for the backward kernel alone. `k` and `v` are read as if they had
    the dtype of `q`."""

    name = "jagged_attention"
    outputs = {"out": _PACKED, "norms": _PACKED}

    def results(self, call: Call) -> list[Spec]:
        q = call.q
        rows, heads = q.shape[-3], q.shape[-2]
        wide = q.dtype if q.dtype.itemsize > 2 else "float32"
        return [Spec((rows, heads, call.v.shape[-1]), q.dtype), Spec((rows, heads, 2), wide)]

    def reads(self, params: Mapping[str, Any]) -> Reads:
        return Reads(results=True)

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        out, norms = call.results
        summed = tuple(sum(wanted.get(name, ())) for name in "qkv")
        arguments = call.with_(
            out=out, norms=norms, d_out=cotangents[0], summed=summed if any(summed) else ()
        )
        return dict(zip("qkv", xp.bind(JAGGED_ATTENTION_BACKWARD, **arguments)))


class _JaggedAttentionBackward(_FirstOrderOnly):
    name = "jagged_attention_backward"
    operands = {**_FirstOrderOnly.operands, "out": _PACKED, "norms": _PACKED, "d_out": _HEADS}
    linear_in = ("d_out",)  # So that its transpose is refused in the op's own words.
    outputs = {"d_q": _PACKED, "d_k": _PACKED, "d_v": _PACKED}

    def results(self, call: Call) -> list[Spec]:
        return [Spec(x.shape[-3:], x.dtype) for x in (call.q, call.k, call.v)]


JAGGED_ATTENTION, JAGGED_ATTENTION_BACKWARD = _JaggedAttention(), _JaggedAttentionBackward()
