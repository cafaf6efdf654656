"""A lookup in parameters, whose gradients cost the rows that it reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from ops_core._ops.embedding.arguments import with_batch, without_batch
from ops_core._primitives.embedding import lookup as kernels
from ops_core._primitives.embedding.bags import Bags
from ops_core._primitives.embedding.gradients import table_gradients
from ops_torch import _private
from ops_torch._backend import TORCH
from ops_torch._dispatch.launch import DTYPES
from ops_torch._tables.fast_lookup import fast_lookup
from ops_torch._tables.gradient import Contents, RowGradient
from ops_torch._tables.stepper import Stepper
from ops_torch._tables.terms import SavedLookup, Term
from ops_torch._tables.traced import MARKER, TracedGradient


def lookup_params(op: str, widths: Sequence[int], **options: Any) -> tuple[Any, ...]:
    """Checks the options of `embedding.lookup` once, for `look_up`."""
    return without_batch(TORCH, op, widths, **options).params()


def look_up(
    tables: Sequence[Tensor],
    params: tuple[Any, ...],
    indices: Any,
    offsets: Any,
    weights: Any = None,
    stepper: Stepper | None = None,
    *,
    are_shards: bool = False,
) -> Tensor:
    """What `embedding.lookup` gives, in float32 or wider. Only the batch is checked here.

    Tables that `are_shards` are no leaves, but hand their gradients on to leaves as they are. Their
    batch and cotangent are buffers of the exchange, which nothing else writes to.
    """
    if isinstance(indices, Proxy):  # torch.fx records the call whole.
        arguments = (list(tables), params, indices, offsets, weights, stepper)
        return indices.tracer.create_proxy("call_function", look_up, arguments, {})  # type: ignore[return-value]
    dtype = "float64" if torch.float64 in [x.dtype for x in tables] else "float32"
    if isinstance(weights, Tensor) and weights.is_floating_point():
        weights = weights.to(DTYPES[dtype])
    bags = Bags(indices, offsets, weights, *params)
    if torch.is_grad_enabled():
        if stepper is not None and not stepper.learns(tables):
            tables, stepper = stepper.frozen(tables), None
        if can_be_lazy(tables, are_shards):
            if is_dynamo_compiling():
                return _in_graph(MARKER, tuple(_checked(bags)), dtype, *tables)
            return _apply((bags, dtype, stepper, are_shards), weights, *tables)
    return _run(bags, tables, dtype)[1]


def _checked(bags: Bags) -> Bags:
    return with_batch(TORCH, bags, *bags[:3])


def _run(bags: Bags, tables: Sequence[Tensor], dtype: str) -> tuple[Bags, Tensor]:
    """The checked batch, and the result. A batch that takes the fast path needed no conversion."""
    is_plain_call = not (is_dynamo_compiling() or torch.is_grad_enabled())
    if is_plain_call and (result := fast_lookup(bags, tables, dtype)) is not None:
        return bags, result
    bags = _checked(bags)
    return bags, kernels.lookup(TORCH, bags, tables, "", dtype)


def can_be_lazy(tables: Sequence[Tensor], are_shards: bool = False) -> bool:
    """Whatever made a table that is no leaf would need its dense gradient anyway."""
    if _private.is_exporting() or _private.are_transforms_active() or _private.in_forward_mode():
        return False
    leaves = [are_shards or x.is_leaf for x in tables if x.requires_grad]
    return len(leaves) > 0 and all(leaves) and not tables[0].is_meta


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(marker: Tensor, bags: tuple[Any, ...], dtype: str, *tables: Tensor) -> Tensor:
    return _apply((Bags(*bags), dtype, None, False), bags[2], *tables)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, weights: Tensor | None, *tables: Tensor) -> Tensor:
        bags, dtype, ctx.stepper, ctx.is_private = call
        bags, result = _run(bags, tables, dtype)
        ctx.params, ctx.tables = bags.params(), tables
        ctx.set_materialize_grads(False)
        # Only the gradient of the weights needs the rows to stay as they are.
        ctx.save_for_backward(*bags[:3], *(tables if ctx.needs_input_grad[1] else ()))
        return result

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        indices, offsets, weights, *kept = ctx.saved_tensors
        bags = Bags(indices, offsets, weights, *ctx.params)
        of_weights = kernels.weights_gradient(TORCH, bags, kept, "", cotangent) if kept else None
        tables, wanted, stepper = ctx.tables, ctx.needs_input_grad[2:], ctx.stepper
        if (
            stepper is not None
            and not _has_to_be_dense(cotangent)
            and stepper.takes(bags, tables, wanted, cotangent)
        ):
            return None, of_weights, *[None] * len(tables)
        return None, of_weights, *row_gradients(bags, tables, wanted, cotangent, ctx.is_private)


def _has_to_be_dense(cotangent: Tensor) -> bool:
    """Whether the gradients will be differentiated again, or are one of a batch.

    Or a tracer is at work that, unlike torch.compile's, would take a subclass for a constant.
    """
    is_traced = _private.is_fake_or_traced() and not _private.is_functionalized(cotangent)
    return is_traced or torch.is_grad_enabled() or _private.is_batched(cotangent)


def _kept(x: Tensor | None, is_private: bool) -> Any:
    return x if x is None or is_private else x.clone(memory_format=torch.contiguous_format)


def row_gradients(
    bags: Bags,
    tables: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangent: Tensor,
    is_private: bool = False,
) -> Sequence[Tensor | None]:
    """What a lookup's backward pass returns for its tables."""
    if _has_to_be_dense(cotangent):
        names = {f"tables[{i}]": () for i, is_wanted in enumerate(wanted) if is_wanted}
        widths = [x.shape[1] for x in tables]
        return table_gradients(TORCH, bags, tables, widths, cotangent, names)
    # A loader may fill the same buffers again before the step.
    indices, offsets, weights, copy = (_kept(x, is_private) for x in (*bags[:3], cotangent))
    shapes, used = [x.shape for x in tables], set(bags.tables())
    lookup = SavedLookup(Bags(indices, offsets, weights, *bags.params()), shapes, copy)
    is_traced, device = _private.is_fake_or_traced(), cotangent.device

    def gradient(number: int) -> Tensor:
        terms, like = [Term(lookup, number)], (shapes[number], tables[number].dtype, device)
        return TracedGradient(terms, *like) if is_traced else RowGradient(Contents(terms), *like)

    return [gradient(i) if wanted[i] and i in used else None for i in range(len(tables))]


# No transform is active, so the checks in `Function.apply` can be skipped.
_apply = super(torch.autograd.Function, _Lookup).apply
