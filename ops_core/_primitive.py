"""The description of a kernel: its results' shapes and its derivatives, for both frameworks.

Operands are contiguous arrays of fixed rank behind any number of batch axes, the same number on
all of them, which broadcast as in NumPy. So rules count axes from the end, and the front ends sum
gradients over the batch axes that an operand lacks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, ClassVar, NamedTuple, TypeAlias

from ops_core._backend import AnyBackend, DType, Size, Tensor


class Spec(NamedTuple):
    shape: tuple[Size, ...]
    dtype: DType


class Param(Enum):
    SIZE = "size"  # May be symbolic.
    SIZES = "sizes"  # A tuple of those. It shapes the results, and the kernel does not get it.
    INT = "int"
    FLAG = "flag"
    TEXT = "text"
    SCALAR = "scalar"
    FILL = "fill"  # A scalar that a linear primitive writes, and that is 0 in its derivative.


class Degree(Enum):
    LINEAR = "linear"  # In all float operands together.
    MULTILINEAR = "multilinear"  # In each float operand, given the others.
    NONLINEAR = "nonlinear"


class Reads(NamedTuple):
    """Which float arrays a nonlinear primitive's rules read, and so have to be kept."""

    operands: bool = True
    results: bool = False


class Node(NamedTuple):
    """One call, as its rules see it. An array that was not kept has only `shape` and `dtype`."""

    operands: Sequence[Tensor]
    results: Sequence[Tensor]
    params: Mapping[str, Any]


# One entry for each operand or result. None stands for zeros, and a missing tail for Nones.
Derivatives: TypeAlias = Sequence[Tensor | None]

Operands: TypeAlias = Sequence[Tensor]
Params: TypeAlias = Mapping[str, Any]
Wanted: TypeAlias = Sequence[bool]

PRIMITIVES: dict[str, Primitive] = {}


class Primitive:
    name: ClassVar[str]
    # Exported programs keep name and version, so a changed signature needs a new version.
    version: ClassVar[int] = 1
    # The rank of the first operand without batch axes.
    rank: ClassVar[int]
    params: ClassVar[Mapping[str, Param]] = {}

    def __init__(self) -> None:
        self.kernel = f"{self.name}_v{self.version}"
        PRIMITIVES[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def results(self, operands: Operands, params: Params) -> list[Spec]:
        """Shapes without the batch axes."""
        raise NotImplementedError

    def degree(self, params: Params) -> Degree:
        return Degree.NONLINEAR

    def reads(self, params: Params) -> Reads:
        return Reads()

    def vjp(
        self, xp: AnyBackend, node: Node, cotangents: Derivatives, wanted: Wanted
    ) -> Derivatives:
        """Gradients for the `wanted` operands. At least one cotangent is not None."""
        raise NotImplementedError(f"{self.name} has no reverse-mode derivative")

    def jvp(self, xp: AnyBackend, node: Node, tangents: Derivatives) -> Derivatives:
        """Tangents of the results. Only nonlinear primitives have to state this."""
        degree = self.degree(node.params)
        if degree is Degree.NONLINEAR:
            raise NotImplementedError(f"{self.name} has no forward-mode derivative")
        params = {k: 0 if self.params[k] is Param.FILL else v for k, v in node.params.items()}
        if degree is Degree.LINEAR:
            like = first_given(tangents)
            operands = [
                or_zeros(xp, tangent, x, like) if is_inexact(xp.dtype(x)) else x
                for x, tangent in zip(node.operands, tangents)
            ]
            return xp.bind(self, *operands, **params)
        terms = [
            xp.bind(self, *node.operands[:i], tangent, *node.operands[i + 1 :], **params)
            for i, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return [add(*parts) for parts in zip(*terms)]

    def kept(
        self, xp: AnyBackend, operands: Operands, results: int, params: Params, wanted: Wanted
    ) -> list[bool]:
        """For each operand and then each result, whether the rules need its values."""
        degree = self.degree(params)
        floats, keeps_results = self.reads(params) if degree is Degree.NONLINEAR else (False, False)
        factors = sum(wanted) if degree is Degree.MULTILINEAR else 0
        kept = [
            floats or factors > own or not is_inexact(xp.dtype(x))
            for x, own in zip(operands, wanted)
        ]
        return kept + [keeps_results] * results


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


def padded(derivatives: Derivatives, count: int) -> list[Tensor | None]:
    return [*derivatives, *[None] * (count - len(derivatives))]


def widest(*indices: Tensor) -> DType:
    """The widest dtype among index arrays."""
    dtype = indices[0].dtype
    for index in indices[1:]:
        if index.dtype.itemsize > dtype.itemsize:
            dtype = index.dtype
    return dtype
