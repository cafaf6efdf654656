"""The tracer of the eager fast path: symbolic tensors, and a back end that records kernel calls.

A `StandIn` has a dtype and a shape but no data, and its first extent may be a symbolic `Extent`.
Comparing extents gives a `Guard`, which the `Recorder` assumes to hold and native code checks on
every replay. Anything else that would need a size's value or a tensor's data raises `NoRecipe`.
shortcuts.py has the overview.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from ops_core._declaration import Call, batch_of_result
from ops_core._derivatives import Node
from ops_core._primitive import Primitive, is_inexact
from ops_torch import _private
from ops_torch._dispatch.launch import DTYPE_NAMES, DTYPES

_EQUAL, _UNEQUAL, _AT_LEAST = range(3)
_Terms = tuple[int, int, int]


class NoRecipe(Exception):
    """Raised when an op does something that a recipe cannot express."""


class _MissingAttribute(NoRecipe, AttributeError):
    """It is an `AttributeError` too, so that an op may still ask `hasattr`."""


class _Symbol:
    def __getattr__(self, name: str) -> NoReturn:
        raise _MissingAttribute(f"a symbolic {type(self).__name__} has no {name}")


def _give_up(*_: Any, **__: Any) -> NoReturn:
    raise NoRecipe


@dataclass(frozen=True, eq=False)
class Extent(_Symbol):
    """`times * size + plus`, where `size` is the value or first extent of that `argument`."""

    argument: int
    plus: int = 0
    times: int = 1

    def __add__(self, other: Any) -> Extent:
        return replace(self, plus=self.plus + other) if type(other) is int else _give_up()

    def __sub__(self, other: Any) -> Extent:
        return self + -other

    def __mul__(self, other: Any) -> Extent:
        is_small = type(other) is int and 0 < self.times * other < 2**20
        return (
            Extent(self.argument, self.plus * other, self.times * other) if is_small else _give_up()
        )

    def __eq__(self, other: Any) -> Any:
        return Guard(terms_of(self), terms_of(other), _EQUAL)

    def __ne__(self, other: Any) -> Any:
        return Guard(terms_of(self), terms_of(other), _UNEQUAL)

    def __ge__(self, other: Any) -> Any:
        return Guard(terms_of(self), terms_of(other), _AT_LEAST)

    def evaluate(self, sizes: Sequence[Any]) -> Any:
        """The value of this extent, given the size of each argument."""
        return sizes[self.argument] * self.times + self.plus

    __radd__, __rmul__ = __add__, __mul__
    __bool__ = __format__ = _give_up


def terms_of(size: Any) -> _Terms:
    """Encodes a size as `(argument, plus, times)` for native code. A constant's argument is -1."""
    if isinstance(size, Extent):
        return size.argument, size.plus, size.times
    return (-1, size, 0) if type(size) is int else _give_up()


@dataclass(frozen=True)
class Guard:
    """A comparison of two sizes that has to hold for a recipe to be replayed."""

    left: _Terms
    right: _Terms
    relation: int

    __bool__ = _give_up


@dataclass(frozen=True, eq=False)
class StandIn(_Symbol):
    """A symbolic tensor. `value` numbers it: arguments come first, then each kernel's results."""

    value: int
    shape: tuple[Any, ...]
    dtype: torch.dtype
    requires_grad: bool  # This is False while gradients are disabled.
    is_reshaped: bool = False

    __eq__ = __bool__ = _give_up

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self) -> tuple[int, ...]:
        """A recipe serves any strides, unless a gradient has to get the tensor's layout."""
        return _give_up() if self.requires_grad else (1,) * self.ndim

    def reshape(self, *shape: Any) -> StandIn:
        whole = tuple(shape[0]) if isinstance(shape[0], (tuple, list)) else shape
        if any(type(n) is int and n < 0 for n in whole):
            raise NoRecipe
        return replace(self, shape=whole, is_reshaped=True)


class Recorder:
    """A `Backend` that records kernel calls and guards."""

    # A recipe runs only our kernels, so an op that calls any of these has none.
    arange = concat = constants = exp = full = has_faulted = overwrite = silu = _give_up
    call_op = read_size = scatter_rows = unexpanded = where = _give_up

    def __init__(self, arguments: int) -> None:
        self.values = arguments
        self.guards: list[Guard] = []
        self.steps: list[Node] = []

    def bind(self, primitive: Primitive, /, **arguments: Any) -> Sequence[StandIn]:
        operands, params = primitive.flat(arguments)
        # Each operand has to have the whole batch shape, or extent 1 on all batch axes.
        batches = [x.shape[: operands[0].ndim - primitive.rank] for x in operands]
        mapped = [b for b in batches if not all(type(n) is int and n == 1 for n in b)] or batches
        batch = mapped[0]
        if primitive.updated or not all(self._are_equal(b, batch) for b in mapped):
            raise NoRecipe
        specs = primitive.results(Call(primitive.defaults | arguments))
        requires_grad = any(x.requires_grad for x in operands)
        results = [
            StandIn(
                self.values + i,
                (*batch_of_result(batch, params["summed"], i), *shape),
                DTYPES[dtype],
                requires_grad and is_inexact(DTYPE_NAMES[DTYPES[dtype]]),
            )
            for i, (shape, dtype) in enumerate(specs)
        ]
        self.values += len(results)
        self.steps.append(Node(primitive, operands, results, params))
        return results

    def _are_equal(self, shape: Sequence[Any], other: Sequence[Any]) -> bool:
        return len(shape) == len(other) and all(
            terms_of(m) == terms_of(n) or self.holds(m == n) for m, n in zip(shape, other)
        )

    def array(self, op: str, name: str, value: Any) -> Any:
        return value if isinstance(value, StandIn) else _give_up()

    def seed(self, op: str, value: Any, rate: float) -> Any:
        return value

    def size(self, op: str, name: str, value: Any) -> Any:
        return value if isinstance(value, (int, Extent)) else _give_up()

    def is_negative(self, size: Any) -> bool:
        return not self.holds(size >= 0)

    def holds(self, condition: Any) -> bool:
        if not isinstance(condition, Guard):
            return bool(condition)
        self.guards.append(condition)
        return True

    def is_static(self, size: Any) -> bool:
        return type(size) is int

    def dtype(self, x: Any) -> str:
        return DTYPE_NAMES[x.dtype]

    def is_weak(self, x: Any) -> bool:
        return False

    def autocast_dtype(self, x: Any) -> None:
        if _private.is_autocasting():
            raise NoRecipe

    def cast(self, x: Any, dtype: Any) -> Any:
        return x if DTYPES[dtype] == x.dtype else _give_up()

    def sum(self, x: Any, axes: Sequence[int]) -> Any:
        return _give_up() if axes else x

    def broadcast_to(self, x: Any, shape: Sequence[Any]) -> Any:
        return x if self._are_equal(x.shape, shape) else _give_up()

    def moveaxis(self, x: Any, source: int, destination: int) -> Any:
        return x if source == destination else _give_up()

    def indexed(self, x: Any) -> Any:
        return x

    def copies_to_merge(self, x: Any, first_axis: int) -> bool:
        return False  # The fast path is never taken for such a view.

    def has_symbolic_zeros(self) -> bool:
        return False

    def merges_scatters(self, like: Any) -> bool:
        return False

    def resharded(self, op: str, x: Any, sharding: Any) -> Any:
        return x if sharding is None else _give_up()

    def stop_gradient(self, x: Any) -> Any:
        return replace(x, requires_grad=False)
