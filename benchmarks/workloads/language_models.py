"""transformers' models with random weights, on our attention and experts and on the stock ones."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data
from benchmarks.workload import OURS, Race, workload

_SIZES = {
    "vocab_size": 2048,
    "hidden_size": 512,
    "intermediate_size": 1408,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
_MODELS = {
    "Llama": ("llama", _SIZES),
    "Qwen3 MoE": ("qwen3_moe", _SIZES | _EXPERTS),
    "GPT-2": ("gpt2", {"vocab_size": 2048, "n_embd": 512, "n_layer": 4, "n_head": 8}),
}


def _race(kind: str, sizes: dict[str, int], task: str, data: Data) -> Race:
    has_experts = "num_experts" in sizes
    lengths = {"padded": [1024, 700, 400, 250, 160, 100, 60, 30], "generate": [300, 200, 120, 40]}
    rows = np.array([data.scaled(n) for n in lengths.get(task, [512, 512])])
    mask = np.arange(rows.max())[::-1] < rows[:, None]

    def prepare(attention: str, experts: str, ids: Any, mask: Any) -> Callable[[], Any]:
        import transformers

        from ops_torch.compat.transformers import register

        register()
        torch.manual_seed(0)
        model = (
            transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(kind, **sizes),
                attn_implementation=attention,
                dtype=getattr(torch, data.dtype),
                **{"experts_implementation": experts} if has_experts else {},
            )
            .eval()
            .to(ids.device)
        )

        @torch.inference_mode()
        def step() -> Any:
            if task != "generate":
                return model(ids, attention_mask=mask, logits_to_keep=1).logits
            options = {"max_new_tokens": 32, "min_new_tokens": 32, "do_sample": False}
            # With random weights the top tokens are nearly tied, so only the first step's logits
            # are compared.
            return (
                model.generate(
                    ids,
                    attention_mask=mask,
                    pad_token_id=0,
                    output_logits=True,
                    return_dict_in_generate=True,
                    **options,
                )
                .logits[0]
                .to(model.dtype)
            )

        return step

    contenders = {OURS: partial(prepare, "jagged_ops", "jagged_ops")}
    for experts in ("grouped_mm", "eager")[: 1 + has_experts]:
        name = f"SDPA and {experts} experts" if has_experts else "SDPA"
        contenders[name] = partial(prepare, "sdpa", experts)
    args = data.rng().integers(1, 2048, mask.shape), mask.astype(np.int64)
    return Race(args, contenders, peers_compile=False, keeps_state=True)


_TASKS = {"full": "forward", "padded": "forward, padded", "generate": "generating, padded"}
for _model, _config in _MODELS.items():
    for _dtype in ("float32", "bfloat16"):
        for _task, _title in _TASKS.items():
            workload(f"{_model}, {_title}, {_dtype}", sweeps=False, kind="model", dtype=_dtype)(
                partial(_race, *_config, _task)
            )
