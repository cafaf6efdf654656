"""A declared kernel with its derivatives, for both frameworks.

Operands have a fixed rank behind any number of batch axes, the same number on all of them, which
broadcast as in NumPy. So rules count axes from the end. The gradient of an operand that the batch
shares is a sum over it: a rule passes `summed=wanted[name]`, and the kernel adds up as it goes.
Without that, the front end sums afterwards.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ops_core._backend import AnyBackend, DType, Tensor
from ops_core._declaration import Call, Declaration, Grouped, Layout, Operand, Type


class Degree(Enum):
    LINEAR = "linear"  # In all float operands together.
    MULTILINEAR = "multilinear"  # In each float operand, given the others.
    NONLINEAR = "nonlinear"


class Reads(NamedTuple):
    """Which float arrays a nonlinear primitive's rules read, and so have to be kept."""

    operands: bool = True
    results: bool = False


# One entry for each result. None stands for zeros, and a missing tail for Nones.
Derivatives: TypeAlias = Sequence[Tensor | None]
# Tangents or gradients by operand, with a list for a list. What is missing or None is zeros.
ByOperand: TypeAlias = Mapping[str, Any]
# The operands that need a gradient, each with the `summed` that gives it their batch axes. So do
# the members of a list, as "tables[2]".
Wanted: TypeAlias = Mapping[str, tuple[int, ...]]

# What the kernels that group rows into segments have in common.
GROUPING = Grouped(into="segments", attribute="keys")
BY_ROW, BY_SEGMENT = Operand(2, Layout.ROWS, "rows"), Operand(2, Layout.ROWS, "segments")

# By kernel, such as "gather_rows_v1".
PRIMITIVES: dict[str, Primitive] = {}


class Primitive(Declaration):
    # Of a nonlinear primitive: the operands in each of which it is linear all the same.
    linear_in: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        if PRIMITIVES.setdefault(self.kernel, self) is not self:
            raise ValueError(f"{self.kernel} is declared twice")

    def degree(self, params: Mapping[str, Any]) -> Degree:
        """`params` are those of a flat call."""
        return Degree.NONLINEAR

    def reads(self, params: Mapping[str, Any]) -> Reads:
        return Reads()

    def vjp(self, xp: AnyBackend, call: Call, cotangents: Derivatives, wanted: Wanted) -> ByOperand:
        """Gradients for the `wanted` operands. At least one cotangent is not None."""
        raise NotImplementedError(f"{self.name} has no reverse-mode derivative")

    def jvp(self, xp: AnyBackend, call: Call, tangents: ByOperand) -> Derivatives:
        """Tangents of the results. A nonlinear primitive states them, and ignores `summed`."""
        raise NotImplementedError(f"{self.name} has no forward-mode derivative")

    def without_fills(self, call: Call) -> dict[str, Any]:
        """The arguments of a linear call's derivative."""
        fills = [name for name, param in self.params.items() if param.type is Type.FILL]
        return call.with_(**{name: 0 for name in fills if getattr(call, name) is not None})


class Linear(Primitive):
    def degree(self, params: Mapping[str, Any]) -> Degree:
        return Degree.LINEAR


class Multilinear(Primitive):
    def degree(self, params: Mapping[str, Any]) -> Degree:
        return Degree.MULTILINEAR


def is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def first_given(derivatives: Derivatives) -> Tensor:
    return next(x for x in derivatives if x is not None)


def or_zeros(xp: AnyBackend, derivative: Tensor | None, of: Tensor, like: Tensor) -> Tensor:
    """`derivative`, or zeros in its place, with the batch axes and device of `like`."""
    if derivative is not None:
        return derivative
    new_batch_axes = (1,) * max(0, like.ndim - len(of.shape))
    return xp.full((*new_batch_axes, *of.shape), 0, of.dtype, like)


def add(*terms: Tensor | None) -> Tensor | None:
    total = None
    for term in terms:
        if term is not None:
            total = term if total is None else total + term
    return total


def widest(*indices: Tensor) -> DType:
    """The widest dtype among index arrays."""
    dtype = indices[0].dtype
    for index in indices[1:]:
        if index.dtype.itemsize > dtype.itemsize:
            dtype = index.dtype
    return dtype
