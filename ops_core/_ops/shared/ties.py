"""Gives a min or max the derivatives of torch's `scatter_reduce` into a table of zeros.

torch counts the table's 0 as one more tied entry, even where it leaves the table out of the result.
So the entries of an extreme of 0 get less than the whole gradient. Its forward mode leaves the
0 out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ops_core._backend import Tensor
from ops_core._primitive import Primitive

_Op = TypeVar("_Op", bound=Callable[..., Any])


class _TyingWithZero:
    """A back end that sets `ties_with_zero` on every kernel that has it."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def __getattr__(self, name: str) -> Any:
        return getattr(self._xp, name)

    def bind(self, primitive: Primitive, /, **arguments: Any) -> Sequence[Tensor]:
        if "ties_with_zero" in primitive.params:
            arguments["ties_with_zero"] = True
        return self._xp.bind(primitive, **arguments)


def tied_with_zero(op: _Op) -> _Op:
    """The same op, with torch's derivatives wherever its min or max is 0."""

    @functools.wraps(op)
    def tied(xp: Any, *args: Any, **kwargs: Any) -> Any:
        return op(_TyingWithZero(xp), *args, **kwargs)

    return tied  # type: ignore[return-value]
