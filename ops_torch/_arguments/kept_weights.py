"""Keeps the sorted weights of `Edges` in step with a tensor that is changed in place.

`Edges` are a pytree whose structure saved programs record, so they cannot gain a field. The link is
instead two attributes on the sorted copy: `original` is the caller's tensor, and `stamp` shows
whether that has changed. `torch.compile`, `deepcopy` and pickling all preserve attributes.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from ops_core._ops.prepared import with_weights
from ops_core._prepared import Edges
from ops_torch import _private
from ops_torch._backend import TORCH
from ops_torch._dispatch.launch import DTYPES, check_storage

_Op = TypeVar("_Op", bound=Callable[..., Any])

# memcmp is several times as fast as `torch.equal`.
_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


def linking_weights(prepare_edges: _Op) -> _Op:
    """Wraps `prepare_edges`, so that its result is linked to the `weights` that it was given."""

    @functools.wraps(prepare_edges)
    def op(*args: Any, **kwargs: Any) -> Edges:
        edges, weights = prepare_edges(*args, **kwargs), kwargs.get("weights")
        if weights is not None and not is_exporting():
            (kept,) = edges.sorted_weights
            is_cut_off = weights.requires_grad and not torch.is_grad_enabled()
            kept.original = weights.detach() if is_cut_off else weights
            if not is_dynamo_compiling():
                kept.stamp = _stamp(weights)
        return edges

    return op  # type: ignore[return-value]


def _is_on_host(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.is_cpu


def _stamp(weights: torch.Tensor) -> torch.Tensor | None:
    """A copy that shows later whether `weights` have changed, or None if there is no way to tell.

    On a GPU, comparing values would synchronise, and the version counter misses writes through
    `.data`. So there they always count as changed.
    """
    weights = _private.unwrapped(weights)
    if not _is_on_host(weights) or _private.is_fake_or_traced():
        return None
    with _private.unobserved():
        return weights.detach().clone(memory_format=torch.contiguous_format)


def _is_unchanged(weights: torch.Tensor, stamp: Any) -> bool:
    weights = _private.unwrapped(weights)
    if not (_is_on_host(stamp) and _is_on_host(weights)):
        return False
    if (weights.shape, weights.dtype) != (stamp.shape, stamp.dtype):
        return False
    check_storage("prepare_edges", "weights", [weights])
    if weights.is_contiguous():
        return _memcmp(weights.data_ptr(), stamp.data_ptr(), stamp.nbytes) == 0
    bits = DTYPES[f"int{8 * stamp.itemsize}"]
    with _private.unobserved():
        return torch.equal(weights.detach().view(bits), stamp.view(bits))


def with_current_weights(value: Any) -> Any:
    """Returns an op's argument, but sorts the weights of `Edges` again if they may have changed."""
    if not isinstance(value, Edges) or not value.sorted_weights:
        return value
    kept: Any = value.sorted_weights[0]
    # An export would bake the original weights into its program, whatever edges it is given later.
    if is_exporting() or not hasattr(kept, "original"):
        return value
    if not is_dynamo_compiling() and _is_unchanged(kept.original, getattr(kept, "stamp", None)):
        return value
    return with_weights(TORCH, value, kept.original)
