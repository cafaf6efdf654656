"""`Jagged` in torch."""

from __future__ import annotations

import sys
import warnings
from typing import Any, Self

import torch

from ops_core import _checks as check
from ops_core._host import NDArray
from ops_core._jagged import JaggedBase
from ops_torch import _private
from ops_torch._backend import TORCH


class Jagged(JaggedBase[torch.Tensor]):
    """Segments of different lengths, as one object.

    It is an immutable pytree of its two arrays, so it passes through `jit`, `vmap`, `grad`,
    `torch.compile` and a DataLoader. Its methods call the ops of the same names, and take their
    keywords. Arithmetic works with scalars, and with a `Jagged` of the same offsets. `len` counts
    segments, and `x[i]` is one.

    Args:
        values: `[N, ...]`, the rows of all segments, end to end.
        offsets: `[S + 1]`. Segment `s` is `values[offsets[s]:offsets[s + 1]]`.

    >>> x = Jagged.from_lists([[1.0, 2.0], [], [3.0, 4.0, 5.0]])
    >>> x
    Jagged([[1., 2.], [], [3., 4., 5.]], dtype=float32, capacity=5)
    >>> x.mean().tolist()
    [1.5, 0.0, 4.0]
    >>> (10 * x.mask(x > 1.5)).to_lists()
    [[20.0], [], [30.0, 40.0, 50.0]]
    """

    __module__ = "ops_torch"
    _ops, _xp, _array_type = sys.modules["ops_torch"], TORCH, torch.Tensor

    @classmethod
    def from_nested(cls, nested: torch.Tensor) -> Self:
        """In torch: from a nested tensor, ragged along axis 1. Without gaps, it shares memory."""
        if not getattr(nested, "is_nested", False):
            raise TypeError(check.wrong("from_nested", "nested", "be a nested tensor", "another"))
        own: Any = (
            torch.nested.as_nested_tensor(list(nested.unbind()), layout=torch.jagged)
            if nested.layout != torch.jagged
            else nested
        )
        if isinstance(own.shape[1], int):
            expected = "be ragged along its second axis"
            raise ValueError(check.wrong("from_nested", "nested", expected, own.shape))
        whole = cls(own.values(), own.offsets())
        return whole if own.lengths() is None else whole.slice(0, own.lengths())

    def to_nested(self) -> torch.Tensor:
        """In torch: a nested tensor of the jagged layout. Without slack, it shares the memory."""
        has_slack = not self._is_readable(self.offsets) or self.offsets[[0, -1]].tolist() != [
            0,
            self.capacity,
        ]
        own = self.slice(0, self.capacity) if has_slack else self
        return torch.nested.nested_tensor_from_jagged(own.values, own.offsets)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """In torch, as `Tensor.to`. The offsets go to the same device, and keep their dtype."""
        values = self.values.to(*args, **kwargs)
        return type(self)(
            values, self.offsets.to(values.device, non_blocking=kwargs.get("non_blocking", False))
        )

    def pin_memory(self) -> Self:
        """In torch, a DataLoader calls this if it has `pin_memory=True`."""
        return type(self)(self.values.pin_memory(), self.offsets.pin_memory())

    @staticmethod
    def _from_host(array: NDArray, dtype: Any = None) -> Any:
        # Arrow's memory is not to be written, which `from_arrow` says.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            tensor = torch.from_numpy(array)
        return tensor if dtype is None else tensor.to(dtype)

    @classmethod
    def _beside(cls, array: NDArray, like: Any) -> Any:
        return cls._from_host(array).to(like.device)

    @staticmethod
    def _is_on_cpu(array: Any) -> bool:
        return array.is_cpu

    @staticmethod
    def _to_host(array: Any) -> NDArray:
        return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)

    @staticmethod
    def _is_readable(array: Any) -> bool:
        if torch.compiler.is_compiling() or not isinstance(array, torch.Tensor) or array.is_meta:
            return False
        return _private.nothing_intercepts([array])


torch.export.register_dataclass(Jagged, serialized_type_name="jagged_ops.Jagged")
torch.serialization.add_safe_globals([Jagged])
