"""Reads transformers' own mask, and says it again as segments if that loses nothing."""

from __future__ import annotations

import functools
import sys
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from transformers.masking_utils import eager_mask, sdpa_mask
from transformers.modeling_utils import PreTrainedModel

_Ints = npt.NDArray[np.int64]


class Pass(NamedTuple):
    """One call of `jagged_attention`. Queries that belong to another pass see no key in it."""

    offsets: torch.Tensor
    options: dict[str, Any]


@functools.cache
def _modules_take_sdpa_masks(of_config: str) -> bool:
    name = of_config.replace(".configuration_", ".modeling_")
    members = vars(sys.modules[name]) if name in sys.modules else {}
    if (
        name.startswith("transformers.models.")
        and members
        and "ALL_ATTENTION_FUNCTIONS" not in members
    ):
        raise ValueError(f"{name} has its own attention, and cannot use 'jagged_ops'")
    models: list[Any] = [
        x
        for x in members.values()
        if isinstance(x, type) and issubclass(x, PreTrainedModel) and x.__module__ == name
    ]
    return bool(models) and all(x._supports_sdpa for x in models)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _takes_sdpa_masks(of_config: str) -> bool:
    return _modules_take_sdpa_masks(of_config)


def takes_sdpa_masks(config: Any) -> bool:
    """SDPA's masks are bools, and None may stand for a causal one.

    Other models may do arithmetic on their masks, or not say which layers are causal. They get
    those of eager attention, which are added to the scores, and of which None hides nothing.
    """
    return _takes_sdpa_masks(type(config).__module__)


def create_mask(*args: Any, config: Any = None, **kwargs: Any) -> torch.Tensor | None:
    """A stock mask, with a place for what all layers learn of it."""
    mask = (sdpa_mask if takes_sdpa_masks(config) else eager_mask)(*args, config=config, **kwargs)
    if mask is not None and not torch.compiler.is_compiling():
        mask = mask.contiguous()  # Or else `generate` does that, and the copy loses the place.
        mask.jagged_ops_passes = {}
    return mask


def passes_of(mask: Any, batch: int, queries: int, keys: int, copies: int) -> list[Pass] | None:
    """For a batch in which each element comes `copies` times. None if it cannot be expressed.

    A mask that is not from `create_mask` may have changed unnoticed, so it is not looked into.
    """
    known = getattr(mask, "jagged_ops_passes", None)
    if known is None or mask.shape[1:] != (1, queries, keys) or len(mask) not in (1, batch):
        return None
    if mask.is_meta or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    key = batch, copies, None if mask.is_inference() else mask._version
    if key not in known:
        spans = _spans(mask[:, 0])
        if spans is not None:
            spans = np.repeat(spans, batch // len(mask) * copies, 1)
        known[key] = None if spans is None else _passes(spans[0], spans[1], keys, mask.device)
    return known[key]


def _spans(mask: torch.Tensor) -> _Ints | None:
    """The first key that each query sees, and the one after its last, if it sees all between."""
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            return None
        mask = mask == 0
    bits = mask.view(torch.uint8)
    begins = bits.argmax(-1, keepdim=True).int()
    ends = begins + bits.sum(-1, keepdim=True, dtype=torch.int32)
    keys = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device)
    if not torch.equal(((keys >= begins) & (keys < ends)).view(torch.uint8), bits):
        return None
    return torch.stack([begins, ends])[..., 0].cpu().numpy().astype(np.int64)


def _passes(begins: _Ints, ends: _Ints, keys: int, device: torch.device) -> list[Pass] | None:
    """One pass for runs of queries that each see one key more, and one for runs that see the same.

    The first are sequences. The second are such as decoding, encoders, and padding on the right.
    """
    starts = np.arange(len(begins))[:, None] * keys
    begins, ends = (begins + starts).ravel(), (ends + starts).ravel()
    sees, widest = begins < ends, int((ends - begins).max())
    both = sees[1:] & sees[:-1] & (begins[1:] < ends[:-1])
    grows = both & (ends[1:] == ends[:-1] + 1)
    grows &= begins[1:] == np.maximum(begins[:-1], ends[1:] - widest)
    is_causal = np.concatenate([grows, [False]]) | np.concatenate([[False], grows])
    is_flat = sees & ~is_causal
    stays = is_flat[1:] & is_flat[:-1] & (begins[1:] == begins[:-1]) & (ends[1:] == ends[:-1])
    passes = []
    for chosen, follows in ((is_causal, grows), (is_flat, stays)):
        firsts = np.flatnonzero(chosen & ~np.concatenate([[False], follows]))
        lasts = np.flatnonzero(chosen & ~np.concatenate([follows, [False]]))
        if len(firsts) == 0:
            continue
        # Between two runs lies a segment without keys.
        offsets = np.stack([firsts, lasts + 1], 1).ravel()
        kv_offsets = np.stack([begins[firsts], ends[lasts]], 1).ravel()
        lengths = np.diff(kv_offsets)
        if (lengths < 0).any():
            return None
        lengths[1::2] = 0
        own = [torch.from_numpy(x).to(device) for x in (offsets, kv_offsets, lengths)]
        options: dict[str, Any] = {"kv_offsets": own[1], "kv_lengths": own[2]}
        options["causal"] = chosen is is_causal
        if lengths.max() > widest:
            options["window"] = widest - 1, None
        passes.append(Pass(own[0], options))
    return passes or None
