"""Checks of users' arguments. A message names the op, the argument, and what was expected."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ops_core._backend import AnyBackend, Size, Tensor
from ops_core._integers import OTHER_INTEGERS, limits
from ops_core._primitive import is_inexact

FLOATS = ("float16", "bfloat16", "float32", "float64")
INDICES = ("int32", "int64")  # Kernels take only these. `index` widens the other integers.
INTEGERS = INDICES + OTHER_INTEGERS
NUMBERS = FLOATS + INDICES

# No machine addresses this many bytes, and sums of sizes this large still cannot overflow.
LARGEST_SIZE = 2**48


def wrong(op: str, name: str, expected: str, got: object) -> str:
    return f"{op}: expected {name} to {expected}, but got {got}"


def one_of(choices: Sequence[str]) -> str:
    return " or ".join((", ".join(choices[:-1]), choices[-1])) if len(choices) > 1 else choices[0]


def array(
    xp: AnyBackend,
    op: str,
    name: str,
    value: Any,
    dtypes: Sequence[str] | None = None,
    rank: int | None = None,
) -> Tensor:
    x = xp.array(op, name, value)
    if dtypes is not None and xp.dtype(x) not in dtypes:
        raise TypeError(wrong(op, name, f"have dtype {one_of(dtypes)}", xp.dtype(x)))
    if rank is not None and x.ndim != rank:
        raise ValueError(wrong(op, name, f"be {rank}-D", f"shape {tuple(x.shape)}"))
    return x


def rows(
    xp: AnyBackend, op: str, name: str, value: Any, dtypes: Sequence[str] | None = None
) -> Tensor:
    """Checks that an argument is an array of shape `[N, ...]`."""
    x = array(xp, op, name, value, dtypes)
    if x.ndim == 0:
        raise ValueError(wrong(op, name, "have at least one axis", "shape ()"))
    return x


def shaped_floats(xp: AnyBackend, op: str, name: str, value: Any, shape: Sequence[Size]) -> Tensor:
    x = array(xp, op, name, value, FLOATS)
    if x.ndim != len(shape) or not all(xp.holds(m == n) for m, n in zip(x.shape, shape)):
        got = f"shape {tuple(x.shape)}"
        raise ValueError(wrong(op, name, f"have shape {tuple(shape)}", got))
    return x


def index(xp: AnyBackend, op: str, name: str, value: Any, rank: int | None = 1) -> Tensor:
    """Checks positions or counts of any integer dtype, and returns them as int32 or int64."""
    x = array(xp, op, name, value, INTEGERS, rank)
    if xp.dtype(x) in INDICES:
        return x
    if x.dtype.itemsize < 4:
        return xp.cast(x, "int32")
    # A value too large for the signed type is out of range anyway. It is saturated, because
    # wrapping could turn it into -1, which means padding.
    signed = xp.cast(x, "int64")
    return xp.where(signed < 0, 2 ** (8 * signed.dtype.itemsize - 1) - 1, signed)


def offsets(xp: AnyBackend, op: str, name: str, value: Any) -> Tensor:
    x = index(xp, op, name, value)
    if not xp.holds(x.shape[0] != 0):
        raise ValueError(wrong(op, name, "have at least one entry", "none"))
    return x


def length(xp: AnyBackend, op: str, name: str, x: Tensor, expected: Size, reason: str) -> None:
    """Checks that `len(x)` is `expected`. `reason` reads like "one for each row of src"."""
    if not xp.holds(x.shape[0] == expected):
        raise ValueError(wrong(op, name, f"have {expected} entries, {reason}", x.shape[0]))


def python_scalar(value: Any) -> Any:
    """Converts a NumPy scalar, which torch.compile presents as a 0-D array, to a Python one."""
    return (
        value.item() if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0 else value
    )


def size(xp: AnyBackend, op: str, name: str, value: Any) -> Size:
    value = python_scalar(value)
    if isinstance(value, bool):
        raise TypeError(wrong(op, name, "be an int", "bool"))
    value = xp.size(op, name, value)
    if xp.is_negative(value) or (xp.is_static(value) and value > LARGEST_SIZE):
        got = value if xp.is_static(value) else "a negative number"
        raise ValueError(wrong(op, name, f"be in [0, {LARGEST_SIZE}]", got))
    return value


def addressable(op: str, name: str, value: int) -> int:
    """Checks a size that was read from the data because the user left out the argument `name`."""
    if value > LARGEST_SIZE:
        raise ValueError(f"{op}: the data asks for {name} = {value}, more than {LARGEST_SIZE}")
    return value


def size_or_read(xp: AnyBackend, op: str, name: str, value: Any, exact: Any) -> Size:
    """Returns the size that the user gave, or else reads it from the scalar array `exact()`."""
    return xp.read_size(op, name, exact()) if value is None else size(xp, op, name, value)


def id_count(xp: AnyBackend, op: str, name: str, value: Any, ids: Tensor) -> Size:
    """The number of segments that the user gave, or else `max(ids) + 1`."""
    if value is not None:
        return size(xp, op, name, value)
    return xp.read_size(op, name, largest(xp, ids, if_empty=-1), plus=1)


def largest(xp: AnyBackend, x: Tensor, if_empty: int) -> Tensor:
    """The maximum of 1-D `x`, or `if_empty`, computed without branching on a symbolic size."""
    if xp.is_static(x.shape[0]) and x.shape[0] > 0:
        return x.max()
    return xp.concat([x, xp.full((1,), if_empty, x.dtype, x)], 0).max()


def integer(op: str, name: str, value: Any) -> int:
    value = python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(wrong(op, name, "be an int", type(value).__name__))
    return int(value)


def axis(op: str, name: str, value: Any, rank: int) -> int:
    value = integer(op, name, value)
    if not -rank <= value < rank:
        raise ValueError(wrong(op, name, f"be in [{-rank}, {rank})", value))
    return value % rank


def flag(op: str, name: str, value: Any) -> bool:
    value = python_scalar(value)
    if not isinstance(value, bool):
        raise TypeError(wrong(op, name, "be a bool", repr(value)))
    return value


def choice(op: str, name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(wrong(op, name, f"be {one_of([repr(c) for c in choices])}", repr(value)))
    return value


def sequence(op: str, name: str, value: Any) -> Sequence[Any]:
    if not isinstance(value, (list, tuple)):
        raise TypeError(wrong(op, name, "be a list", type(value).__name__))
    return value


def function(op: str, name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(wrong(op, name, "be callable", type(value).__name__))


def _number(value: Any) -> Any:
    """Converts a NumPy scalar or a concrete 0-D JAX array to a Python number.

    It goes through `np.asarray`, which refuses tracers. Outside `jit`, `item` alone would take a
    tracer's value and silently lose its derivative.
    """
    value = python_scalar(value)
    if not isinstance(value, (int, float)) and hasattr(value, "__array_namespace__"):
        with suppress(TypeError):
            return np.asarray(value).item() if value.ndim == 0 else value
    return value


def real(op: str, name: str, value: Any) -> float:
    value = _number(value)
    if not isinstance(value, (int, float, np.longdouble)):
        raise TypeError(wrong(op, name, "be a Python or NumPy scalar", type(value).__name__))
    return float(value)


def fill(xp: AnyBackend, op: str, name: str, value: Any, dtype: str) -> float:
    """Checks that a fill value is a Python scalar that `dtype` can hold."""
    value = _number(value)
    number = real(op, name, value)
    if (dtype.startswith("float8") or dtype == "complex32") and not xp.holds(number == 0):
        raise ValueError(wrong(op, name, f"be 0, the only fill offered for {dtype}", value))
    if is_inexact(dtype):
        return number
    if dtype == "bool":
        return int(number != 0)
    low, high = limits(dtype)
    if not (xp.holds(low <= value) and xp.holds(value <= high) and xp.holds(value % 1 == 0)):
        raise ValueError(wrong(op, name, f"be a value of {dtype}", value))
    whole = int(value)
    # Kernels take the fill as a signed 64-bit integer, so a large uint64 is passed by its bits.
    return whole - 2**64 if dtype == "uint64" and whole >= 2**63 else whole


def common_dtype(op: str, name: str, dtypes: Sequence[str]) -> str:
    """The dtype that all share, or for mixed floats the narrowest one that holds them all."""
    if all(dtype == dtypes[0] for dtype in dtypes):
        return dtypes[0]
    if not all(dtype in FLOATS for dtype in dtypes):
        raise TypeError(wrong(op, name, "be of one dtype, or all floats", ", ".join(dtypes)))
    return "float64" if "float64" in dtypes else "float32"


def mixable(
    xp: AnyBackend, op: str, name: str, arrays: Sequence[Tensor]
) -> tuple[list[Tensor], str]:
    """Returns the arrays and the dtype that they promote to.

    Only weakly typed arrays are cast, because kernels can read mixed floats as they are.
    """
    strong = [xp.dtype(x) for x in arrays if not xp.is_weak(x)]
    if 0 < len(strong) < len(arrays):
        dtype = common_dtype(op, name, strong)
        fits = [xp.is_weak(x) and is_inexact(dtype) >= is_inexact(xp.dtype(x)) for x in arrays]
        arrays = [
            xp.cast(x, dtype) if can_cast and dtype != "bool" else x
            for x, can_cast in zip(arrays, fits)
        ]
    return list(arrays), common_dtype(op, name, [xp.dtype(x) for x in arrays])


def promoted(xp: AnyBackend, op: str, name: str, arrays: Sequence[Tensor]) -> list[Tensor]:
    arrays, dtype = mixable(xp, op, name, arrays)
    return [x if xp.dtype(x) == dtype else xp.cast(x, dtype) for x in arrays]
