"""An optimiser's step on any parameters. The tables of one lookup take one call of the kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ops_core._ops.embedding.optimizers import Optimizer, State, zeros_on_huge_pages
from ops_core._ops.embedding.updates import take_step
from ops_torch import _private
from ops_torch._backend import TORCH
from ops_torch._devices import why_no_kernels
from ops_torch._dispatch.launch import DTYPES
from ops_torch._tables.formulas import ParamState, step_in_torch
from ops_torch._tables.gradient import Contents
from ops_torch._tables.parameter import local_part
from ops_torch._tables.terms import SavedLookup

KINDS = ("means", "squares")


def state_types(optimizer: Optimizer, x: Tensor) -> dict[str, tuple[Any, torch.dtype]]:
    """The shape and dtype of each array that the optimiser keeps for a parameter."""
    shape = tuple(x.shape)[: 1 if optimizer._kind == "RowwiseAdagrad" else None]
    kept = zip(KINDS, optimizer._states_of([x]))
    return {kind: (shape, DTYPES[specs[0].dtype]) for kind, specs in kept if specs}


def zeros(shape: Any, dtype: Any, device: torch.device) -> Tensor:
    """They are on huge pages if the device has kernels."""
    if len(shape) not in (1, 2) or device.type == "meta" or why_no_kernels(device):
        return torch.zeros(shape, dtype=DTYPES[dtype], device=device)
    name = str(dtype).removeprefix("torch.")
    return zeros_on_huge_pages(TORCH, shape, name, torch.empty(0, device=device))


def state_beside(x: Tensor | None, shape: Any, dtype: torch.dtype, parameter: Tensor) -> Tensor:
    """State on its parameter's device. It starts at 0 if there was none that fits."""
    if x is None or x.shape != shape or (x.is_meta and not parameter.is_meta):
        if _private.is_plain(parameter) or not shape:
            x = zeros(shape, dtype, parameter.device)
        else:  # That of a subclass, such as a DTensor, is laid out as the parameter is.
            like = parameter.detach()
            x = torch.zeros_like(
                like if like.shape == shape else like.flatten(1).sum(1), dtype=dtype
            )
    x = x.to(parameter.device, dtype)
    is_shared = _private.is_plain(parameter) and parameter.is_cpu and parameter.is_shared()
    return x.share_memory_() if is_shared else x


def is_capturing(x: Tensor) -> bool:
    """Whether ops on it are being recorded in a CUDA graph."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def local_state(x: Tensor, state: Mapping[str, Any], count: int | Tensor) -> ParamState:
    means, squares = state.get("means"), state.get("squares")
    if type(x) is torch.nn.Parameter:
        return ParamState(x, means, squares, count)
    return ParamState(local_part(x), local_part(means), local_part(squares), count)


def take_steps(
    optimizer: Optimizer,
    rate: float | Tensor,
    gradients: Iterable[tuple[ParamState, Contents | Tensor]],
) -> None:
    """The caller counts the step, and has turned gradients off."""
    calls: dict[Any, dict[int, ParamState]] = {}
    plain = []
    for param, gradient in gradients:
        if isinstance(gradient, Tensor):
            plain.append((param, gradient))
        elif (term := gradient.term()) is not None:
            # Only Adam's result depends on the count.
            key = term.lookup, term.scale, None if param.means is None else param.steps
            if calls.setdefault(key, {}).setdefault(term.table, param) is not param:
                calls[*key, len(calls)] = {term.table: param}  # It is another table's gradient too.
    for (lookup, scale, *_), tables in calls.items():
        count = next(iter(tables.values())).steps
        count = _scalar(count + 0, torch.int32, lookup.cotangent)  # The kernel adds to this copy.
        step_rows(optimizer, rate, lookup, tables, count, scale)
    for param, dense in plain:
        step_in_torch(optimizer, rate, param, dense)


def _scalar(x: float | Tensor, dtype: torch.dtype, like: Tensor) -> Tensor:
    if isinstance(x, Tensor):
        fits = x.dtype == dtype and x.ndim == 0 and x.device == like.device
        return x if fits else x.to(like.device, dtype).reshape(())
    return torch.full((), x, dtype=dtype, device=like.device)


def _stand_in(optimizer: Optimizer, like: Tensor, width: int) -> ParamState:
    empty = like.new_empty(0, width)
    kept = {kind: like.new_empty(x[0]) for kind, x in state_types(optimizer, empty).items()}
    return ParamState(empty, kept.get("means"), kept.get("squares"), 0)


def step_rows(
    optimizer: Optimizer,
    rate: float | Tensor,
    lookup: SavedLookup,
    tables: Mapping[int, ParamState],
    count: Tensor,
    scale: float = 1,
) -> None:
    """One call of the kernel, on some of the tables of a lookup. It adds 1 to `count`."""
    bags, g = lookup.bags, lookup.cotangent
    if scale != 1 and bags.pools() and bags.weights is None:
        g = g * scale  # Weights would make the kernel keep a term for each id, not for each bag.
    elif scale != 1:
        weights = g.new_ones(bags.indices.shape) if bags.weights is None else bags.weights
        bags = bags.with_(weights=weights * scale)
    if len(tables) < len(lookup.shapes):
        # Each other table stands in as one without rows, for which any id is padding.
        bags = bags.with_(ignores=True)
        missing = {i: width for i, (_, width) in enumerate(lookup.shapes) if i not in tables}
        by_width = {width: _stand_in(optimizer, g, width) for width in set(missing.values())}
        tables = {**tables, **{number: by_width[width] for number, width in missing.items()}}
    arrays, means, squares, _ = zip(*[tables[number] for number in range(len(tables))])
    state = State(count, *(() if x[0] is None else x for x in (means, squares)))
    take_step(TORCH, optimizer, list(arrays), state, bags, g, _scalar(rate, g.dtype, g))
