"""Tables of 8 or 4 bits a value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Size, Tensor
from ops_core._container.host import NDArray
from ops_core._primitives.embedding import lookup
from ops_core._primitives.embedding.bags import Bags

# Each front end adds a function that gives an array's first rows, if it has values to read.
SAMPLERS: list[Callable[[Any, slice], NDArray | None]] = []
_FROM_FBGEMM = {
    8: "torch.cat([codes, scales.contiguous().view(torch.half).float().view(torch.uint8)], 1)",
    4: "torch.cat([codes, scales], 1)",
}


def check_layout(op: str, name: str, data: Any, bits: int) -> None:
    """Refuses the rows of FBGEMM's tables, which start with their scale and bias in float16.

    Our scale would be read from their codes, which make it negative in half of the rows, or from
    their padding, which makes it 0 beside codes that are not.
    """
    for sample in SAMPLERS:
        rows = sample(data, slice(64)) if getattr(data, "ndim", 0) == 2 else None
        if rows is None or rows.dtype != np.uint8 or rows.shape[1] < bits:
            continue
        ends = rows[:, -bits:].copy().view(np.float32 if bits == 8 else np.float16)
        scales, biases = ends.T
        # At 4 bits the minimum is rounded first, which can take it just past the maximum.
        is_negative = scales < (0 if bits == 8 else -abs(biases) / 1024 - 2.0**-23)
        if (is_negative | ((scales == 0) & rows[:, :-bits].any(1))).any():
            got = (
                "other rows. Convert FBGEMM's `codes, scales` from split_embedding_weights() by "
                + _FROM_FBGEMM[bits]
            )
            raise ValueError(check.wrong(op, name, "end each row in its scale and bias", got))


@dataclass(frozen=True, eq=False)
class Quantized:
    """A table in 8 or 4 bits a value, as a pytree with the one array `data`.

    Args:
        data: The bytes, a row of them for each row of the table. They are laid out as by torch's
            `embedding_bag_byte_prepack` or `embedding_bag_4bit_prepack`, so those fit here too.
            Rows of FBGEMM's `IntNBit` tables do not, and are refused.
        bits: 8 or 4.
    """

    data: Any
    bits: int

    def __post_init__(self) -> None:
        if self.bits in (4, 8):
            check_layout("Quantized", "data", self.data, self.bits)

    @property
    def shape(self) -> tuple[Size, Size]:
        """The shape of the table before it was quantised."""
        return self.data.shape[0], lookup.width_of(self.data.shape[1], self.bits)


def checked_bits(op: str, name: str, bits: Any) -> int:
    if (count := check.integer(op, name, bits)) not in (4, 8):
        raise ValueError(check.wrong(op, name, "be 8 or 4", count))
    return 8 if count == 8 else 4  # Returning a literal keeps it constant under torch.compile.


def bits_by_table(op: str, bits: Any, modules: Sequence[Sequence[str]]) -> list[list[int]]:
    """For each module's names of tables, their bits. A mapping may leave some at 8."""
    if not isinstance(bits, Mapping):
        return [[checked_bits(op, "bits", bits)] * len(names) for names in modules]
    if unknown := set(bits).difference(*modules):
        raise ValueError(check.wrong(op, "bits", "have the names of tables as keys", unknown))
    return [[checked_bits(op, "bits", bits.get(name, 8)) for name in names] for names in modules]


def refuse_sharded(op: str) -> NoReturn:
    got = "sharded ones. Load their checkpoint into a model on one device first"
    raise TypeError(check.wrong(op, "model", "hold whole tables", got))


def checked_data(xp: AnyBackend, op: str, name: str, table: Quantized) -> Tensor:
    bits = checked_bits(op, f"{name}.bits", table.bits)
    data = check.array(xp, op, f"{name}.data", table.data, ("uint8",), 2)
    if not xp.holds(data.shape[1] >= bits):
        expected = f"have rows of {bits} bytes or more"
        raise ValueError(check.wrong(op, f"{name}.data", expected, f"shape {tuple(data.shape)}"))
    return data


def quantize(xp: Backend[ArrayLike, Any], table: ArrayLike, bits: int) -> Quantized:
    """Quantises each row of a table uniformly, between the row's minimum and its maximum.

    A row dequantises to non-finite values if it holds NaN or an infinity, if at 4 bits its minimum
    or its step overflows float16, or if at 8 bits its range overflows float32. As in torch, a range
    under about 1e-8 at 8 bits is mostly lost.

    Args:
        table: `[V, D]`, of floats.
        bits: 8, or for an even `D` also 4. A row then takes `D + 8` or `D / 2 + 4` bytes.

    Returns:
        A `Quantized` table, which `lookup` reads directly.

    >>> small = quantize(array([[0.0, 1.0, 5.0, 15.0]]), 4)
    >>> small.shape, small.data[0, :2].tolist()
    ((1, 4), [16, 245])
    """
    op = "quantize"
    x, bits = check.array(xp, op, "table", table, check.FLOATS, 2), checked_bits(op, "bits", bits)
    if bits == 4 and not xp.holds(x.shape[1] % 2 == 0):
        raise ValueError(check.wrong(op, "table", "have an even width, for 4 bits", x.shape[1]))
    return Quantized(xp.bind(lookup.QUANTIZE, table=xp.stop_gradient(x), bits=bits)[0], bits)


def dequantize(xp: Backend[Any, Array], table: Quantized) -> Array:
    """The table that a quantised one stands for.

    Args:
        table: A `Quantized` table.

    Returns:
        `[V, D]`, in float32.

    >>> dequantize(quantize(array([[0.0, 1.2, 15.0, 7.0]]), 4)).tolist()
    [[0.0, 1.0, 15.0, 7.0]]
    """
    op = "dequantize"
    if not isinstance(table, Quantized):
        raise TypeError(check.wrong(op, "table", "be Quantized", type(table).__name__))
    data = checked_data(xp, op, "table", table)
    rows = xp.arange(data.shape[0], "int64", data)
    bounds = xp.arange(2, "int64", data) * data.shape[0]
    every_row = Bags(rows, bounds, None, "0", "none", op)
    return lookup.lookup(
        xp, every_row, [data], str(checked_bits(op, "bits", table.bits)), "float32"
    )
