"""The interface through which an op uses JAX or torch. By convention a `Backend` is called `xp`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

# In public signatures: what a front end accepts, and what it returns.
ArrayLike = TypeVar("ArrayLike")
Array = TypeVar("Array")

# Inside ops: an array of either framework. The two share operators, indexing, `shape`, `ndim`,
# `reshape`, `sum(axis)` and `max()`; the rest goes through the back end.
Tensor: TypeAlias = Any
# A name such as "float32", or the framework's own dtype.
DType: TypeAlias = Any
# An int, or the framework's symbolic size. Never pass one to `int` or `len`, or branch on it.
Size: TypeAlias = Any

_In = TypeVar("_In", contravariant=True)
_Out = TypeVar("_Out", covariant=True)


class Backend(Protocol[_In, _Out]):
    def bind(self, primitive: Any, /, **arguments: Any) -> Sequence[Tensor]:
        """Calls a `Primitive`. Returns the operands that it updates, and then its results."""

    def call_op(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`op(self, ...)` for a public op, by its eager fast path if the framework has one."""

    def array(self, op: str, name: str, value: _In) -> Tensor:
        """Returns a user's argument as an array, or raises a TypeError."""

    def seed(self, op: str, value: Any, rate: float) -> Any:
        """Returns the `seed` of a dropout at `rate`, with a typed JAX key as its raw data."""

    def size(self, op: str, name: str, value: Any) -> Size:
        """Returns a user's argument as a size, or raises a TypeError."""

    def is_negative(self, size: Size) -> bool:
        """If that cannot be known yet, it is False, and the size is checked at run time."""

    def read_size(self, op: str, name: str, scalar: Tensor, plus: int = 0) -> Size:
        """Reads `max(scalar + plus, 0)` from an array as a size.

        Where the value cannot be read, as under `jit`, it raises a ValueError that asks the user to
        pass the argument `name`.
        """

    def holds(self, condition: Any) -> bool:
        """Whether a condition on sizes is true. An unknown one is, and is checked at run time."""

    def is_static(self, size: Size) -> bool:
        """Whether a size is a known int, and not symbolic."""

    def dtype(self, x: Tensor) -> str: ...

    def is_weak(self, x: Tensor) -> bool:
        """Whether `x` is weakly typed, and so takes the dtype of the other operand."""

    def autocast_dtype(self, x: Tensor) -> str | None:
        """The dtype in which autocast would run a matrix product of `x`, if it is on."""

    def constants(
        self, build: Callable[..., Sequence[Any]], key: tuple[Hashable, ...], like: Tensor
    ) -> Sequence[Tensor]:
        """Returns cached int32 arrays for the `(values, shape)` pairs that `build(*key)` gives."""

    def cast(self, x: Tensor, dtype: DType) -> Tensor: ...

    def full(self, shape: Sequence[Size], value: float, dtype: DType, like: Tensor) -> Tensor: ...

    def arange(self, size: Size, dtype: DType, like: Tensor) -> Tensor: ...

    def where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor: ...

    def sum(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Sums over `axes`, which may be empty, and keeps them with extent 1."""

    def exp(self, x: Tensor) -> Tensor: ...

    def silu(self, x: Tensor) -> Tensor: ...

    def concat(self, arrays: Sequence[Tensor], axis: int) -> Tensor: ...

    def broadcast_to(self, x: Tensor, shape: Sequence[Size]) -> Tensor: ...

    def moveaxis(self, x: Tensor, source: int, destination: int) -> _Out:
        """Moves an axis, and makes the result contiguous."""

    def has_symbolic_zeros(self) -> bool:
        """Whether a gradient of None is taken for zeros. torch raises if an input gets no other."""

    def merges_scatters(self, like: Tensor) -> bool:
        """Whether the compiler fuses `scatter_rows` with a following sum, touching only those."""

    def scatter_rows(self, values: Tensor, rows: Tensor, count: Size) -> Tensor:
        """Returns `count` rows of zeros with `values` at the distinct `rows`, skipping any -1."""

    def resharded(self, op: str, x: Tensor, sharding: Any) -> _Out:
        """Applies the user's `out_sharding` to `x`. None leaves it as it is."""

    def stop_gradient(self, x: Tensor) -> Tensor: ...

    def has_faulted(self, after: Sequence[Tensor]) -> Tensor | None:
        """Whether any call has met bad data by the time that the arrays in `after` are ready.

        It returns None in a framework where the faulty call would already have raised.
        """

    def overwrite(self, out: Tensor, value: Tensor) -> Tensor:
        """Returns `value`, after copying it into `out` if the framework's arrays are mutable."""

    def indexed(self, x: Tensor) -> Tensor:
        """Marks `x` as a table that is only reshaped and bound, so that it need not be copied."""

    def copies_to_merge(self, x: Tensor, first_axis: int) -> bool:
        """Whether flattening the axes of `x` from `first_axis` on would copy it."""

    def unexpanded(self, x: Tensor, kept_axis: int) -> Tensor:
        """Shrinks to extent 1 the axes along which `x` is broadcast, except `kept_axis`."""


AnyBackend: TypeAlias = Backend[Any, Any]
