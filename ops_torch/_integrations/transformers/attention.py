"""transformers' attention function, on `jagged_attention` where the mask allows."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from ops_torch import jagged_attention
from ops_torch._integrations.transformers.masks import Pass, passes_of, takes_sdpa_masks


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, length, width]`, and gives `[batch, length, heads, width]`."""
    for name in ("indices", "block_indices", "cache"):
        if kwargs.get(name) is not None:
            raise NotImplementedError(f"the attention 'jagged_ops' does not take {name}=")
    batch, heads, queries, _ = query.shape
    _, kv_heads, keys, _ = key.shape
    config = getattr(module, "config", None)
    if attention_mask is not None or (config is not None and not takes_sdpa_masks(config)):
        is_causal = False
    elif is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    sinks = kwargs.get("s_aux", kwargs.get("sinks"))
    if sinks is not None and sinks.ndim != 4:
        sinks = sinks.reshape(1, -1, 1, 1)
    bias, wants_weights = kwargs.get("position_bias"), kwargs.get("output_attentions")
    # A cache is read where it lies, with a segment for each head of k, unless q is the larger.
    by_head = queries * heads <= keys * kv_heads and not key.transpose(1, 2).is_contiguous()
    copies, passes = kv_heads if by_head else 1, None
    is_plain = bias is None and not wants_weights and len(key) == batch and queries * keys > 0
    if is_plain and not torch.compiler.is_compiling():
        if attention_mask is not None:
            passes = passes_of(attention_mask, batch, queries, keys, copies)
        else:
            passes = _unmasked(batch * copies, queries, keys, bool(is_causal), query.device)
    if passes is None and softcap is None and sinks is None and not wants_weights:
        arguments = module, query, key, value, attention_mask, dropout, scaling, is_causal
        return sdpa_attention_forward(*arguments, position_bias=bias)
    if passes is None:
        if attention_mask is None and is_causal and queries > 1:
            attention_mask = query.new_ones((queries, keys), dtype=torch.bool).tril()
        return _densely(query, key, value, attention_mask, bias, dropout, scaling, softcap, sinks)

    if not by_head:
        q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    else:
        k, v = key.reshape(-1, 1, key.shape[3]), value.reshape(-1, 1, value.shape[3])
        q = query if queries == 1 else query.unflatten(1, (kv_heads, -1)).transpose(2, 3)
        q = q.reshape(-1, heads // kv_heads, query.shape[3])

    def by_token(x: Tensor) -> Tensor:
        if by_head and queries > 1:
            x = x.reshape(batch, kv_heads, queries, -1).transpose(1, 2)
        return x.reshape(batch, queries, heads, -1)

    options: dict[str, Any] = {"scale": scaling, "softcap": softcap}
    if dropout:
        options |= {"dropout": dropout, "seed": torch.randint(2**62, (), device=query.device)}
    total = None
    for offsets, own in passes:
        if sinks is None:
            out = by_token(jagged_attention(q, k, v, offsets, **own, **options))
        else:
            # A sink is one more key, whose value is 0.
            out, lse = map(
                by_token, jagged_attention(q, k, v, offsets, **own, **options, return_lse=True)
            )
            out = (out * torch.sigmoid(lse - sinks.transpose(1, 2))).to(out.dtype)
        total = out if total is None else total + out
    assert total is not None
    return total.contiguous(), None


@functools.lru_cache(maxsize=8)
def _unmasked(count: int, queries: int, keys: int, causal: bool, device: Any) -> list[Pass] | None:
    """Without a mask, several causal queries align their start with that of the keys."""
    if causal and 1 < queries > keys:
        return None
    with torch.inference_mode(False):  # A later call may have to save these for backward.
        offsets, kv_offsets = (
            torch.arange(0, (count + 1) * step, step, device=device) for step in (queries, keys)
        )
        options: dict[str, Any] = {"kv_offsets": kv_offsets, "causal": causal}
        if causal and 1 < queries < keys:
            options["kv_lengths"] = offsets.diff()
    return [Pass(offsets, options)]


def _densely(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    dropout: float,
    scaling: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """For what neither our kernel nor SDPA takes."""
    key, value = (repeat_kv(x, query.shape[1] // x.shape[1]) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scaling is None else scaling)
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        lowest = torch.finfo(scores.dtype).min
        scores = scores.where(mask, lowest) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1)
    if sinks is not None:
        weights = weights * torch.sigmoid(scores.logsumexp(-1, True) - sinks)
    weights = torch.nn.functional.dropout(weights.to(value.dtype), dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights
