"""Floats of several dtypes, for the kernels that move them and widen as they read."""

from __future__ import annotations

from collections.abc import Sequence

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Tensor


def widened_dtype(xp: AnyBackend, op: str, name: str, arrays: Sequence[Tensor]) -> str | None:
    """The dtype that `arrays` promote to, or None if they are alike."""
    if all(x.dtype == arrays[0].dtype for x in arrays):
        return None
    return xp.dtype(check.promoted(xp, op, name, [x[:0] for x in arrays])[0])
