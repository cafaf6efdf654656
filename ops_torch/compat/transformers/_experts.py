"""transformers' experts function, on `gated_experts`."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ops_torch import gated_experts
from ops_torch.compat.transformers._report import record, why_stock


def experts(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An index past the last expert stands for another rank's, and adds nothing."""
    if record(self, why_stock(hidden_states)):
        return ALL_EXPERTS_FUNCTIONS["auto"](self, hidden_states, top_k_index, top_k_weights)
    if not getattr(self, "has_post_expert_norm", False):
        return _weighted_sums(self, hidden_states, top_k_index, top_k_weights)
    # The norm comes before the weights, so each choice goes through as a token of its own.
    chosen, count = top_k_index.reshape(-1, 1), len(self.down_proj)
    tokens = hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    rows = _weighted_sums(self, tokens, chosen, top_k_weights.new_ones(chosen.shape))
    rows = self._apply_post_expert_norm(rows, chosen[:, 0].clamp(max=count - 1))
    weighted = rows.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def _weighted_sums(self: Any, tokens: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    up = "gate_up_proj" if self.has_gate else "up_proj"
    out = gated_experts(
        tokens,
        chosen,
        gates,
        getattr(self, up),
        self.down_proj,
        up_bias=getattr(self, f"{up}_bias") if self.has_bias else None,
        down_bias=self.down_proj_bias if self.has_bias else None,
        activation=self._apply_gate if self.has_gate else self.act_fn,
        transposed=not self.is_transposed,
    )
    return out.to(tokens.dtype)
