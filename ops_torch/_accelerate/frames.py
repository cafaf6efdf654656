"""Chooses which Python frames dynamo compiles."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any, NoReturn

from ops_torch._private_dynamo import Skip

# Dynamo makes a symbol of each number in a list, such as `tolist` gives, and takes minutes on a
# long one.
_MAX_LIST = 256
# A loop is unrolled, and so compiled again for each length. After this long no more is spent on it.
_MAX_SECONDS = 20
_SECONDS: weakref.WeakKeyDictionary[CodeType, float] = weakref.WeakKeyDictionary()
_REFUSED: weakref.WeakSet[CodeType] = weakref.WeakSet()
_CURRENT: ContextVar[CodeType] = ContextVar("the code that is being compiled")
# These call the user's code, which is still to be compiled. The rest of ours is as fast without.
_CALLERS = (
    *(f"ops_torch._accelerate.{name}" for name in ("api", "function", "modules")),
    *(f"ops_torch._accelerate.{mode}" for mode in ("sparse", "uncaptured")),
    "ops_torch.compat.pyg._fused",
)


def _is_long(x: Any) -> bool:
    return isinstance(x, (list, tuple)) and len(x) > _MAX_LIST


def module_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


def is_internal(frame: Any) -> bool:
    """Whether it runs code of ours that calls none of the user's."""
    module = module_of(frame)
    return module.startswith(("ops_core.", "ops_torch.", "xla_ffi.")) and module not in _CALLERS


def on_frame(frame: Any, compile_frame: Callable[[], Any]) -> Any:
    code = frame.f_code
    if module_of(frame) in _CALLERS:
        return Skip.FRAME
    if is_internal(frame):
        return Skip.CALLEES_TOO
    if _SECONDS.get(code, 0) > _MAX_SECONDS or any(map(_is_long, frame.f_locals.values())):
        return Skip.CALLEES_TOO
    if code in _REFUSED:
        return Skip.FRAME
    start, outer = time.monotonic(), _CURRENT.set(code)
    try:
        compiled = compile_frame()
    finally:
        _CURRENT.reset(outer)
        _SECONDS[code] = _SECONDS.get(code, 0) + time.monotonic() - start
    return Skip.FRAME if code in _REFUSED else compiled


def refuse() -> NoReturn:
    """Has the frame that is being compiled run as written. Those that it calls are compiled."""
    _REFUSED.add(_CURRENT.get())
    raise NotImplementedError("this frame has to run as written")
