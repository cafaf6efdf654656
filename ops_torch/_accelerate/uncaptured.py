"""Finds the gathers and scatters in code that dynamo did not capture, for `explain`."""

from __future__ import annotations

import itertools
import os
import traceback
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ops_core._rewriting.report import Entry
from ops_torch import _private_dynamo as dynamo
from ops_torch._accelerate import backends, frames, indexing
from ops_torch._accelerate.rewrite import operation


def _callers() -> list[FrameType]:
    """The running frames of the accelerated function, from the innermost."""
    stack = (frame for frame, _ in traceback.walk_stack(None))
    return [*itertools.takewhile(lambda x: x.f_globals is not vars(dynamo), stack)]


def calling_line() -> str:
    """The line of the program that called the running op, such as `models.py:12`."""
    for frame in _callers():
        if not frames.module_of(frame).startswith(("torch.", "ops_torch.")):
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    return "unknown"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    name = getattr(function, "__name__", "").replace("__getitem__", "getitem")
    flat = [y for x in (*args, *kwargs.values()) for y in (x if type(x) is tuple else [x])]
    tensors = [x for x in flat if isinstance(x, torch.Tensor)]
    is_listed = indexing.is_indexing(name, len(tensors)) or name == "_grouped_mm"
    # Rewritten graphs and fused layers have their own entries.
    if is_listed and not any(map(frames.is_internal, _callers())):
        described = operation(name, tensors, result)
        backends.note(Entry(calling_line(), described, False, "dynamo did not capture it"))


class UncapturedIndexing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not is_compiling():
            _note(func, args, kwargs or {}, result)
        return result
