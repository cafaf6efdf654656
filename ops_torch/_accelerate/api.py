"""`accelerate` and `explain`."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from ops_core import _checks as check
from ops_core._rewriting.report import Report
from ops_torch._accelerate import backends, modules
from ops_torch._accelerate.function import Calls, tensors_in
from ops_torch._accelerate.uncaptured import UncapturedIndexing

_F = TypeVar("_F", bound=Callable[..., Any])


def accelerate(f: _F) -> _F:
    """Has the gathers, scatters and grouped products of a function or a module use our kernels.

    Values and derivatives of any order are those of `f`, up to rounding. Whatever is not surely the
    same, or would not gain, runs as written. To have inductor fuse the rest, call
    `torch.compile(f, backend="jagged_ops")` instead.

    Args:
        f: Any callable. A module is changed in place, and keeps its parameters, hooks and
            `state_dict`.

    Returns:
        The module itself, or a function with the arguments and results of `f`.

    >>> def layer(x, sources, targets):
    ...     return torch.zeros_like(x).index_add_(0, targets, x[sources])
    >>> accelerate(layer)(array([1.0, 2.0]), array([0, 1]), array([1, 1])).tolist()
    [0.0, 3.0]
    """
    check.function("accelerate", "f", f)
    if isinstance(f, torch.nn.Module):
        if "torch_geometric" in sys.modules:
            importlib.import_module("ops_torch.compat.pyg._models").fuse(f, keeps_ties=True)
        return modules.accelerated(f)
    calls = Calls(f)

    @functools.wraps(f, updated=())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return f(*args, **kwargs) if is_compiling() else calls(*args, **kwargs)

    return cast(_F, accelerated)


def explain(f: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Calls `f(*args, **kwargs)` once, and says what `accelerate` makes of it.

    Args:
        f: The function or module, accelerated or not.
        args, kwargs: Its arguments.

    Returns:
        A report that prints as a table. It is a sequence with an entry for each gather, scatter and
        grouped product: its `source` line, the `operation`, whether it `is_rewritten`, and as
        `outcome` what it became or why it was left.

    >>> (entry,) = explain(lambda x, ids: x[ids], array([[1.0], [2.0]]), array([0, 1, 1]))
    >>> entry.is_rewritten, entry.outcome
    (False, 'it is too small to gain')
    """
    check.function("explain", "f", f)
    with backends.collecting() as entries, UncapturedIndexing():
        Calls(f).traced(args, kwargs, tensors_in(args, kwargs))
    return Report(tuple(entries))
