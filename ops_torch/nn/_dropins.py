"""torch's `Embedding` and `EmbeddingBag`, with gradients that cost the rows that were read.

A result is computed from the detached table, by our kernel where that is faster and else by
torch's, and is then given the lazy gradient. Any call that is not covered is torch's own.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting  # type: ignore[attr-defined]
from torch.nn import functional

from ops_core._ops.segment.indexing import index_select
from ops_core._primitives.embedding.bags import Bags
from ops_torch import _private, embedding
from ops_torch._devices import why_no_kernels
from ops_torch._public import public
from ops_torch._tables.lookup import can_be_lazy, row_gradients
from ops_torch._tables.traced import MARKER

# From this many ids, our pooling makes up for the cost of checking the call.
_MANY_IDS = 1500
_FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int32, torch.int64)
_index_select = public(index_select)


class Options(NamedTuple):
    reduce: str
    padding_idx: int | None
    scale_grad_by_freq: bool = False
    has_last_offset: bool = False


def _flat(x: Tensor) -> Tensor:
    return (x.values() if x.is_nested else x).reshape(-1)


def as_bags(ids: Tensor, offsets: Tensor | None, weights: Tensor | None, options: Options) -> Bags:
    """Converts a batch from torch's form to ours: offsets with their end, and -1 for padding."""
    if options.reduce == "none":
        offsets = torch.arange(2, device=ids.device) * _flat(ids).shape[0]
    elif ids.is_nested:
        offsets = ids.offsets()  # type: ignore[attr-defined]
    elif offsets is None:
        offsets = torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1]
    elif not options.has_last_offset:
        offsets = functional.pad(offsets, (0, 1), value=ids.shape[0])
    ids, weights = _flat(ids), None if weights is None else _flat(weights)
    if options.padding_idx is not None:
        ids = ids.masked_fill(ids == options.padding_idx, -1)
    return Bags(ids, offsets, weights, "0", options.reduce, "Embedding")


class _RowGradientOf(torch.autograd.Function):
    """Returns a finished lookup's result, and in backward gives the table its lazy gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, table: Tensor, options: Options, *batch: Any) -> Tensor:
        ctx.table, ctx.options = table, options
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*batch)
        return result.detach()

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is None:
            return (None,) * 6
        table, (ids, offsets, weights) = ctx.table, ctx.saved_tensors
        bags = as_bags(ids, offsets, weights, ctx.options)
        dtype = torch.promote_types(table.dtype, torch.float32)
        if ctx.options.scale_grad_by_freq:
            in_order = bags.indices.sort().values
            ends = [torch.searchsorted(in_order, bags.indices, right=x) for x in (False, True)]
            bags = bags.with_(weights=1 / (ends[1] - ends[0]).to(dtype))
        elif bags.weights is not None:
            bags = bags.with_(weights=bags.weights.to(dtype))
        g = (cotangent.values() if cotangent.is_nested else cotangent).reshape(-1, table.shape[1])
        (gradient,) = row_gradients(bags, [table], [True], g.to(dtype))
        return cotangent if ctx.needs_input_grad[0] else None, gradient, None, None, None, None


# No transform is active, so the checks in `Function.apply` can be skipped.
_apply = super(torch.autograd.Function, _RowGradientOf).apply


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(marker: Tensor, result: Tensor, table: Tensor, options: Any, *batch: Any) -> Tensor:
    return _apply(result, table, Options(*options), *batch)


def _with_gradient(result: Tensor, table: Tensor, options: Options, *batch: Any) -> Tensor:
    if not (table.requires_grad and torch.is_grad_enabled()):
        return result
    if is_dynamo_compiling():
        return _in_graph(MARKER, result, table, tuple(options), *batch)
    return _apply(result, table, options, *batch)


def _is_covered(layer: Any, table: Any, ids: Any) -> bool:
    """Whether the call can get the lazy gradient. `sparse=True` asks for torch's instead."""
    if layer.sparse or not _private.is_plain(table) or not isinstance(ids, Tensor):
        return False
    if type(ids) is not Tensor and (ids.layout != torch.jagged or is_dynamo_compiling()):
        return False
    if table.dtype not in _FLOATS or table.ndim != 2 or table.numel() == 0:
        return False
    if ids.dtype not in _INTEGERS or (ids.is_nested and ids.layout != torch.jagged):
        return False
    if table.requires_grad and torch.is_grad_enabled():
        is_usable = can_be_lazy([table]) and not _private.is_jit_tracing()
    else:
        is_usable = not (torch.compiler.is_compiling() or _private.is_traced_or_transformed())
    return is_usable and why_no_kernels(table.device) is None


def _can_try_kernel(ids: Tensor) -> bool:
    """Bad ids have to raise torch's own error, so ours must come at once and can be caught."""
    return ids.is_cpu and not (is_dynamo_compiling() or _private.is_fake_or_traced())


def _gathered(table: Tensor, ids: Tensor) -> Tensor:
    if _can_try_kernel(ids) and not ids.is_nested:
        with suppress(ValueError):
            return _index_select(table, 0, ids.reshape(-1)).view(*ids.shape, table.shape[1])
    return functional.embedding(ids, table)


def _rows(table: Tensor, ids: Tensor, options: Options) -> Tensor:
    return _with_gradient(_gathered(table.detach(), ids), table, options, ids, None, None)


def _renorm(layer: Any, ids: Tensor) -> None:
    if layer.max_norm is not None:
        torch.embedding_renorm_(layer.weight.detach(), _flat(ids), layer.max_norm, layer.norm_type)


def padding_of(layer: Any, table: Tensor) -> int | None:
    """`padding_idx` as a row number. It may have been set to a negative one since `__init__`."""
    return None if layer.padding_idx is None else range(table.shape[0])[layer.padding_idx]


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding`, with a gradient that costs the rows that were read.

    It has torch's arguments, results and `state_dict`. Train it with one of `ops_torch.optim`, or
    with any of torch's optimisers at the cost of a dense step.

    >>> layer = Embedding.from_pretrained(torch.ones(9, 2), freeze=False, padding_idx=0)
    >>> layer(torch.tensor([[1, 0], [1, 2]])).sum().backward()
    >>> layer.weight.grad[:3].tolist()
    [[0.0, 0.0], [2.0, 2.0], [1.0, 1.0]]
    """

    __module__ = "ops_torch.nn"

    def forward(self, input: Tensor) -> Tensor:
        table = self.weight
        if not is_scripting():  # noqa: SIM102
            if _is_covered(self, table, input):
                _renorm(self, input)
                options = Options("none", padding_of(self, table), self.scale_grad_by_freq)
                return _rows(table, input, options)
        return functional.embedding(
            input,
            table,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with a gradient that costs the rows that were read.

    It has torch's arguments, results and `state_dict`, and trains as `Embedding` does.

    >>> layer = EmbeddingBag.from_pretrained(torch.arange(9.0)[:, None], padding_idx=0)
    >>> layer(torch.tensor([2, 4, 0, 7]), torch.tensor([0, 3])).tolist()
    [[3.0], [7.0]]
    """

    __module__ = "ops_torch.nn"

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        table = self.weight
        if not is_scripting():  # noqa: SIM102
            if _is_covered(self, table, input) and _is_whole(self, input, offsets):
                return _pooled(self, table, input, offsets, per_sample_weights)
        return self._by_torch(
            table, input, offsets, per_sample_weights, self.padding_idx, self.max_norm
        )

    def _by_torch(
        self,
        table: Tensor,
        ids: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        padding_idx: int | None,
        max_norm: float | None,
    ) -> Tensor:
        return functional.embedding_bag(
            ids,
            table,
            offsets,
            max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            weights,
            self.include_last_offset,
            padding_idx,
        )


def _is_whole(layer: EmbeddingBag, ids: Tensor, offsets: Any) -> bool:
    """Whether the bags hold all the ids. torch's kernels differ on any that are left over."""
    if ids.is_nested:
        offsets = ids.offsets()  # type: ignore[attr-defined]
    elif ids.ndim != 1 or type(offsets) is not Tensor or offsets.ndim != 1:
        return ids.ndim == 2 and offsets is None
    elif not layer.include_last_offset or offsets.shape[0] == 0:
        return offsets.shape[0] > 0
    can_read = offsets.is_cpu and not is_dynamo_compiling()
    return not can_read or int(offsets[-1]) == _flat(ids).shape[0]


def _pooled(layer: EmbeddingBag, table: Tensor, ids: Tensor, offsets: Any, weights: Any) -> Tensor:
    padding = padding_of(layer, table)
    if layer.mode == "max" or layer.scale_grad_by_freq:
        learns = table.requires_grad and torch.is_grad_enabled()
        if learns and not (is_dynamo_compiling() or ids.is_nested) and _are_rows(ids, table):
            return _from_distinct_rows(layer, table, ids, offsets, weights)
        return layer._by_torch(table, ids, offsets, weights, padding, layer.max_norm)
    options = Options(layer.mode, padding, has_last_offset=layer.include_last_offset)
    result = _by_kernel(layer, table.detach(), ids, offsets, weights, options)
    if result is None:
        result = layer._by_torch(table.detach(), ids, offsets, weights, padding, layer.max_norm)
    return _with_gradient(result, table, options, ids, offsets, weights)


def _are_rows(ids: Tensor, table: Tensor) -> bool:
    if ids.numel() == 0:
        return True
    least, most = ids.aminmax()
    return int(least) >= 0 and int(most) < len(table)


def _by_kernel(
    layer: EmbeddingBag, table: Tensor, ids: Tensor, offsets: Any, weights: Any, options: Options
) -> Tensor | None:
    """Pools on our kernel. None if torch's is as fast, as without padding, or might raise."""
    if table.dtype != torch.float64 and options.padding_idx is None:
        return None
    if not _can_try_kernel(ids) or ids.numel() < _MANY_IDS:
        return None
    if _private.is_autocasting() or layer.max_norm is not None:
        return None
    if weights is not None and not (
        layer.mode == "sum" and (weights.shape, weights.dtype) == (ids.shape, table.dtype)
    ):
        return None
    bags = as_bags(ids, offsets, weights, options)
    if bags.offsets[0] != 0 or not _are_rows(_flat(ids), table):
        return None
    try:
        return embedding.lookup([table], *bags[:2], weights=bags.weights, reduce=layer.mode)
    except (ValueError, TypeError):
        return None


def _from_distinct_rows(
    layer: EmbeddingBag, table: Tensor, ids: Tensor, offsets: Any, weights: Any
) -> Tensor:
    """Runs torch's op, with its gradient, on a small table of the rows that the batch reads."""
    _renorm(layer, ids)
    padding = padding_of(layer, table)
    distinct, places = ids.unique(return_inverse=True)
    rows = _rows(table, distinct, Options("none", padding))
    place = [] if padding is None else (distinct == padding).nonzero().flatten().tolist()
    return layer._by_torch(
        rows, places.to(ids.dtype), offsets, weights, next(iter(place), None), None
    )
