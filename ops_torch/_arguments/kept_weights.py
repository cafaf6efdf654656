"""Keeps the sorted weights of `Edges` in step with a tensor that is changed in place.

`Edges` are a pytree whose structure saved programs record, so they cannot gain a field. The link is
instead two attributes on the sorted copy: `original` is the caller's tensor, and `stamp` shows
whether that has changed. `torch.compile`, `deepcopy` and pickling all preserve attributes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from ops_core import _checks as check
from ops_core._ops.prepared import with_weights
from ops_core._prepared import Edges
from ops_torch import _private
from ops_torch import _private_dynamo as dynamo
from ops_torch._backend import TORCH
from ops_torch._dispatch.launch import DTYPES, check_storage
from xla_ffi import _bindings

_Op = TypeVar("_Op", bound=Callable[..., Any])
_PLAIN: tuple[type, ...] = torch.Tensor, torch.nn.Parameter


def linking_weights(prepare_edges: _Op) -> _Op:
    """Wraps `prepare_edges`, so that its result is linked to the `weights` that it was given."""

    @functools.wraps(prepare_edges)
    def op(*args: Any, **kwargs: Any) -> Edges:
        edges, weights = prepare_edges(*args, **kwargs), kwargs.get("weights")
        if weights is not None and not _private.is_exporting():
            (kept,) = edges.sorted_weights
            is_cut_off = weights.requires_grad and not torch.is_grad_enabled()
            kept.original = weights.detach() if is_cut_off else weights
            if not is_dynamo_compiling():
                kept.stamp = _stamp(weights)
        return edges

    return op  # type: ignore[return-value]


def _is_on_host(x: Any) -> bool:
    return type(x) in _PLAIN and x.is_cpu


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
    if weights.is_contiguous() and not weights.is_neg():
        return _bindings.have_same_bits(weights, stamp)  # It is several times as fast as torch.
    if (weights.shape, weights.dtype) != (stamp.shape, stamp.dtype):
        return False
    check_storage("prepare_edges", "weights", [weights])
    bits = DTYPES[f"int{8 * stamp.itemsize}"]
    with _private.unobserved():
        return torch.equal(weights.detach().resolve_neg().view(bits), stamp.view(bits))


def _original(edges: Edges) -> torch.Tensor:
    """The caller's weights, which `resize_` or a new `.data` may have given another length."""
    weights = edges.sorted_weights[0].original
    count = edges.targets.order.shape[0]
    check.length(TORCH, "prepare_edges", "weights", weights, count, "one for each edge")
    return weights


def _is_wrapped(x: torch.Tensor) -> bool:
    return type(x) not in _PLAIN or _private.unwrapped(x) is not x


def _refresh(edges: Edges) -> None:
    """Brings the sorted weights of real edges up to date, in place."""
    kept: Any = edges.sorted_weights[0] if edges.sorted_weights else None
    if not hasattr(kept, "original") or kept.original.device != kept.device or _is_wrapped(kept):
        return
    with _private.unobserved(), torch.inference_mode(kept.is_inference()), torch.no_grad():
        if not _is_unchanged(kept.original, vars(kept).get("stamp", vars(kept).get("refreshed"))):
            weights = _original(edges)
            # Ops go on sorting for themselves, as autograd may have freed the history of `kept`.
            vars(kept).pop("stamp", None)
            kept.refreshed = _stamp(weights)
            orders = torch.cat([edges.targets.order, edges.sources.order])
            kept.detach().copy_(weights[orders])


def _refresh_traced(context: Any) -> None:
    if (edges := dynamo.real_local(context, "value")) is not None:
        _refresh(edges)


def with_current_weights(value: Any) -> Any:
    """Returns an op's argument, but sorts the weights of `Edges` again if they may have changed."""
    if not isinstance(value, Edges) or not value.sorted_weights:
        return value
    # An export would bake the original weights into its program, whatever edges it is given later.
    if _private.is_exporting():
        dynamo.comptime(_refresh_traced, lambda: _refresh(value))
        return value
    kept: Any = value.sorted_weights[0]
    if not hasattr(kept, "original"):
        return value
    if not is_dynamo_compiling() and _is_unchanged(kept.original, getattr(kept, "stamp", None)):
        return value
    return with_weights(TORCH, value, _original(value))


def _fields_with_current_weights(edges: Edges) -> Iterator[Any]:
    """Iterates over `Edges`, but first brings their sorted weights up to date.

    `torch.export`, its programs and `tree_map` take the tensors out without the link to the
    original weights. torch has no hook on flattening a named tuple, other than this one.
    """
    if not is_dynamo_compiling():
        _refresh(edges)
    return tuple.__iter__(edges)


Edges.__iter__ = _fields_with_current_weights  # type: ignore[method-assign, assignment]
