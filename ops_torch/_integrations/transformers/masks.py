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
        known[key] = _read(mask, batch // len(mask) * copies)
    return known[key]


def _read(mask: torch.Tensor, copies: int) -> list[Pass] | None:
    if mask.is_floating_point():
        if not ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            return None
        mask = mask == 0
    batch, _, queries, keys = mask.shape
    # Decoding reads a small mask for each token, and NumPy's calls are the quicker.
    lib: Any = np if queries == 1 else torch
    bits: Any = mask.view(torch.uint8)
    bits = bits.cpu().numpy() if lib is np else bits
    begins, counts = bits.argmax(-1), bits.sum(-1, dtype=lib.int32)
    places = lib.arange(keys, **{} if lib is np else {"device": mask.device})
    if ((places >= begins[..., None]) & (places < (begins + counts)[..., None]) != bits).any():
        return None
    begins, counts = (
        (x if lib is np else x.cpu().numpy())[:, 0].repeat(copies, 0) for x in (begins, counts)
    )
    begins = (begins + np.arange(batch * copies)[:, None] * keys).ravel()
    if queries > 1:
        return _passes(begins, begins + counts.ravel(), mask.device)
    own = np.arange(len(begins) + 1), np.append(begins, len(begins) * keys), counts.ravel()
    return [_pass(*own, mask.device)]


def _pass(offsets: _Ints, kv_offsets: _Ints, lengths: _Ints, device: Any, **options: Any) -> Pass:
    own = [torch.from_numpy(x).to(device) for x in (offsets, kv_offsets, lengths)]
    return Pass(own[0], {"kv_offsets": own[1], "kv_lengths": own[2], **options})


def _passes(begins: _Ints, ends: _Ints, device: torch.device) -> list[Pass] | None:
    """One pass for runs of queries that each see one key more, and one for runs that see the same.

    Query `i` sees rows `begins[i]:ends[i]` of all keys. The first runs are sequences, and the
    second such as encoders and padding on the right.
    """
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
        window = (widest - 1, None) if lengths.max() > widest else None
        causal = chosen is is_causal
        passes.append(_pass(offsets, kv_offsets, lengths, device, causal=causal, window=window))
    return passes or None
