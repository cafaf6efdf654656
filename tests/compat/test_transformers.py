"""transformers' models on "jagged_ops", against the stock attention and experts."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import transformers
from support.without_kernels import REASON, cpu_without_kernels
from torch.testing import assert_close
from transformers.integrations.moe import batched_mm_experts_forward

import ops_torch
from ops_torch.compat.transformers import _attention as attention
from ops_torch.compat.transformers import _masks as masks
from ops_torch.compat.transformers import fusion_report

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MODELS = {
    "llama": {},
    "mixtral": {"sliding_window": 5, "num_local_experts": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    # Sinks, and experts with a bias and weights by input.
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 6, "num_experts_per_tok": 3},
}
OTHERS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
    "llama4_text": {"num_local_experts": 3, "intermediate_size_mlp": 16},
    "gemma4_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 5,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 50,
        "hidden_size_per_layer_input": 8,
        "initializer_range": 0.05,
    },
    # Each query attends to the 4 keys that an indexer selects.
    "deepseek_v32": {"num_key_value_heads": 4, "index_topk": 4, "index_n_heads": 2}
    | dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim"], 8),
}
IDS = torch.randint(2, 50, (3, 12), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(12) < torch.tensor([[12], [7], [1]])).long()
MASKS = {"none": None, "left": RIGHT.flip(1), "right": RIGHT, "holes": (IDS % 4 != 0).long()}

every_model = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture(autouse=True)
def kernel():
    ops_torch.compat.transformers.register()
    with mock.patch.object(attention, "jagged_attention", wraps=ops_torch.jagged_attention) as spy:
        yield spy


def _pair(kind, auto=transformers.AutoModelForCausalLM, stock="eager", **changes):
    """The same weights on our functions and on the stock ones."""
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | (MODELS | OTHERS).get(kind, {}) | changes
    )
    models = []
    for name in ("jagged_ops", stock):
        torch.manual_seed(0)
        names = {"attn_implementation": name, "experts_implementation": name}
        if name == "sdpa":
            del names["experts_implementation"]
        models.append(auto.from_config(copy.deepcopy(config), **names).eval())
        for key, x in models[-1].named_parameters():
            if key.endswith("bias"):
                torch.nn.init.normal_(x, std=0.3)
    return models


def _outcomes(model):
    return set(fusion_report(model).values())


def _assert_alike(models, used, **inputs):
    outcomes = []
    for model in models:
        out = model(IDS, **inputs)[0][used]
        gradients = torch.autograd.grad(out.sin().sum(), model.parameters(), allow_unused=True)
        outcomes.append([out, *gradients])
    assert_close(*outcomes, rtol=1e-3, atol=1e-3)


@every_model
@pytest.mark.parametrize("padding", MASKS)
def test_logits_and_gradients(kernel, kind, padding):
    mask = MASKS[padding]
    models = _pair(kind)
    # Where a query sees no key, SDPA and eager attention differ. Each model follows its default.
    used = mask > 0 if mask is not None and models[0]._supports_sdpa else slice(None)
    _assert_alike(models, used, attention_mask=mask)
    assert (_outcomes(models[0]) == {"fused"}) == kernel.called == (padding != "holes")


@pytest.mark.parametrize("kind", ["mixtral", "exaone", "gemma4_text", "deepseek_v32"])
@pytest.mark.parametrize("padding", ["left", "right"])
def test_padding_gets_sdpas_results_if_the_model_has_sdpa(kind, padding):
    _assert_alike(_pair(kind, stock="sdpa"), slice(None), attention_mask=MASKS[padding])


def test_any_padding_and_window_runs_on_the_kernel():
    """Causal windows and two-sided ones, with every amount of padding in one batch."""
    torch.manual_seed(0)
    size, module = 9, torch.nn.Module()
    places = torch.arange(size)
    distances, right = places[:, None] - places, places < torch.arange(1, size + 1)[:, None]
    qkv = torch.randn(3, size, 2, size, 4, dtype=torch.float64, requires_grad=True)
    for live, before, after in itertools.product([right, right.flip(1)], [1, 2, 4, 7], [0, 1, 3]):
        dense = ((distances <= before) & (distances >= -after) & live[:, None])[:, None]
        with mock.patch.object(masks, "eager_mask", return_value=dense):
            mask = masks.create_mask()
        results = [
            attention.attention(module, *qkv, mask)[0],
            torch.nn.functional.scaled_dot_product_attention(*qkv, dense).transpose(1, 2),
        ]
        assert_close(*((y, torch.autograd.grad(y.sin().sum(), qkv)) for y in results))
        assert after or fusion_report(module) == {"": "fused"}


def test_a_mask_that_is_changed_in_inference_mode_is_read_again():
    model = _pair("llama")[0]
    with torch.inference_mode():
        mask = masks.create_mask(3, 12, 12, config=model.config, allow_is_causal_skip=False)
        model(IDS, mask)
        mask[..., :2] = False
        assert_close(model(IDS, mask).logits, model(IDS, mask.clone()).logits, rtol=0, atol=1e-4)


SEQUENCES = [IDS[0, :7], IDS[1, :1], IDS[2]]
PACKINGS = {
    "offsets": {"return_flash_attn_kwargs": True},
    "only offsets": {"return_flash_attn_kwargs": True, "return_position_ids": False},
    "numbers": {"return_seq_idx": True, "return_position_ids": False},
    "positions": {},
}


def _flattened(packing):
    collate = transformers.DataCollatorWithFlattening(**PACKINGS[packing])
    return collate([{"input_ids": x.tolist()} for x in SEQUENCES])


def _assert_as_separate_runs(ours, stock, packing, **inputs):
    found = ours(**_flattened(packing), **inputs).logits
    expected = torch.cat([stock(x[None]).logits for x in SEQUENCES], 1)
    outcomes = [
        (y, torch.autograd.grad(y.sin().sum(), model.parameters()))
        for y, model in ((found, ours), (expected, stock))
    ]
    assert_close(*outcomes, rtol=1e-3, atol=1e-3)


@every_model
@pytest.mark.parametrize("packing", PACKINGS)
def test_a_flattened_batch_is_as_separate_runs(kind, packing):
    ours, stock = _pair(kind)
    _assert_as_separate_runs(ours, stock, packing)
    assert _outcomes(ours) == {"fused"}


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_flattened_batch_stays_apart_off_the_kernel(kind):
    _assert_as_separate_runs(*_pair(kind), "offsets", output_attentions=True)
    with cpu_without_kernels():
        _assert_as_separate_runs(*_pair(kind), "positions")


def test_an_encoder_on_a_flattened_batch():
    _assert_as_separate_runs(*_pair("bert", transformers.AutoModelForMaskedLM), "offsets")


def test_offsets_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match=r"expected cu_seq_lens_q .* the 36 queries"):
        _pair("llama")[0](IDS, cu_seq_lens_q=torch.tensor([0, 5, 12]))


def test_positions_do_not_narrow_a_mask_of_the_users_own():
    mask, positions = torch.zeros(3, 1, 12, 12), torch.arange(12).repeat(3, 1) % 5
    _assert_alike(_pair("llama"), slice(None), attention_mask=mask, position_ids=positions)


def eager_attention_forward(module, query, key, value, attention_mask, gain=None, **kwargs):
    return gain * value.transpose(1, 2), None


def test_a_keyword_that_only_the_models_eager_attention_knows_is_obeyed():
    class Attention(torch.nn.Module):
        def forward(self, x):
            function = transformers.AttentionInterface().get("jagged_ops", eager_attention_forward)
            return function(self, x, x, x, None, gain=3)[0]

    module, x = Attention(), torch.randn(1, 2, 5, 4)
    assert_close(module(x), 3 * x.transpose(1, 2))
    assert fusion_report(module) == {"": "not fused: its eager attention takes gain="}


def test_a_model_that_drops_queries_keeps_its_causal_mask():
    ours, stock = (model(IDS[:, :4], logits_to_keep=3).logits for model in _pair("gemma4_text"))
    assert_close(ours, stock, rtol=1e-3, atol=1e-3)


@every_model
def test_without_kernels_a_model_runs_as_by_default(kernel, kind):
    ours, stock = _pair(kind, stock=None)
    with cpu_without_kernels():
        found = ours(IDS, MASKS["left"]).logits
    assert torch.equal(found, stock(IDS, MASKS["left"]).logits)
    assert not kernel.called and _outcomes(ours) == {f"not fused: {REASON}"}


def test_function_transforms_and_fake_tensors():
    def derivatives(model):
        weights = dict(model.named_parameters())

        def loss(weights):
            return torch.func.functional_call(model, weights, (IDS, MASKS["left"]))[0].sin().sum()

        return torch.func.grad(loss)(weights), torch.func.jvp(loss, (weights,), (weights,))

    assert_close(*map(derivatives, _pair("gemma2")), rtol=1e-3, atol=1e-3)
    with torch._subclasses.FakeTensorMode():
        _pair("bert", transformers.AutoModel)[0](torch.ones(2, 11, dtype=torch.int64))
    assert_close(*(model(IDS[:2, :11])[0] for model in _pair("bert", transformers.AutoModel)))


def test_a_model_that_is_moved_to_a_device_without_kernels():
    model = _pair("mixtral")[0]
    model(IDS)
    assert model.to("meta", torch.bfloat16)(IDS.to("meta")).logits.shape == (3, 12, 50)
    (outcome,) = _outcomes(model)
    assert "no usable kernels on meta" in outcome


@every_model
def test_packed_sequences(kernel, kind):
    positions = torch.cat([torch.arange(n) for n in (12, 3, 1, 8, 6, 6)]).view(3, 12)
    _assert_alike(_pair(kind), slice(None), position_ids=positions, use_cache=False)
    assert kernel.call_count >= 2


@every_model
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_generation(kernel, kind, cache, padding):
    """The last row is left out: with a window, its padding on the right would see no key."""
    mask = MASKS[padding] if padding == "none" else MASKS[padding][:2].clone()
    if padding == "right":
        mask[1, :9] = 1
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    ours, stock = (
        model.generate(IDS[:2], attention_mask=mask, cache_implementation=cache, **options)
        for model in _pair(kind)
    )
    assert torch.equal(ours.sequences, stock.sequences)
    assert_close(ours.logits, stock.logits, rtol=1e-4, atol=1e-4)
    assert kernel.call_count >= 12 or padding == "right"


def test_several_tokens_read_the_cache_in_place(kernel):
    results = []
    for model in _pair("llama"):
        cache = model(IDS[:, :9], attention_mask=MASKS["left"][:, :9]).past_key_values
        results.append(model(IDS[:, 9:], MASKS["left"], past_key_values=cache).logits[:2])
        if not results[1:]:
            assert kernel.call_args.args[1].data_ptr() == cache.layers[-1].keys.data_ptr()
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_an_encoder(kernel):
    _assert_alike(_pair("bert", transformers.AutoModel), slice(None), attention_mask=RIGHT)
    assert kernel.call_count == 2


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_mask_of_the_users_own_is_obeyed(kind):
    mask = torch.randn(3, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    _assert_alike(_pair(kind), slice(None), attention_mask=mask)


def test_weights_are_returned_if_asked_for():
    assert_close(*(model(IDS, output_attentions=True).attentions for model in _pair("llama")))


def test_dropout_follows_torchs_seed():
    model, logits = _pair("llama", attention_dropout=0.5)[0].train(), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        logits.append(model(IDS).logits)
    assert torch.equal(*logits[:2]) and not torch.equal(*logits[1:])


def test_experts_past_the_last_add_nothing():
    ours, stock = (model.model.layers[0].mlp.experts for model in _pair("mixtral"))
    x, chosen, gates = torch.randn(3, 32), torch.tensor([[0, 5], [5, 5], [4, 1]]), torch.rand(3, 2)
    assert_close(ours(x, chosen, gates), stock(x, chosen % 5, gates * (chosen < 5)))


def test_a_norm_after_each_expert_comes_before_its_weight():
    ours = _pair("mixtral")[0].model.layers[0].mlp.experts
    x, chosen, gates = torch.randn(3, 32), torch.tensor([[0, 2], [3, 1], [4, 1]]), torch.rand(3, 2)
    ours.has_post_expert_norm = True
    ours._apply_post_expert_norm = lambda rows, ids: rows.sin() * ids[:, None]
    assert_close(ours(x, chosen, gates), batched_mm_experts_forward(ours, x, chosen, gates))


@pytest.mark.parametrize("kind", ["pegasus_x", "splinter"])
def test_models_that_do_not_say_which_layers_are_causal(kernel, kind):
    """The first has a decoder that claims not to be, and the second an encoder that is silent."""
    sizes = {
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
        "block_size": 4,
        "init_std": 0.3,
    }
    inputs = {"decoder_input_ids": IDS} if kind == "pegasus_x" else {}
    ours, stock = (
        model(IDS, **inputs)[0] for model in _pair(kind, transformers.AutoModel, **sizes)
    )
    assert_close(ours, stock, rtol=1e-4, atol=1e-4)
    assert kernel.called


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("bloom", "BloomAttention has its own attention code"),
        ("deberta-v2", "DisentangledSelfAttention has its own attention code"),
        ("gpt_neo", "GPTNeoSelfAttention has its own attention code"),
        ("llama4_text", "Llama4TextExperts has its own experts code"),
    ],
)
def test_a_model_with_code_of_its_own_runs_that_and_is_reported(kind, reason):
    models = _pair(kind, transformers.AutoModel)
    _assert_alike(models, RIGHT > 0, attention_mask=RIGHT)
    assert _outcomes(models[0]) - {"fused"} == {f"not fused: {reason}"}


def test_the_report_names_each_module_and_another_setting():
    ours, stock = _pair("mixtral", num_hidden_layers=1)
    assert _outcomes(ours) == {"not fused: it has not run outside torch.compile"}
    assert fusion_report(stock) == {
        "model.layers.0.self_attn": "not fused: its attn_implementation is 'eager'",
        "model.layers.0.mlp.experts": "not fused: its experts_implementation is 'eager'",
    }


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize("packing", ["offsets", "positions"])
def test_a_compiled_model_on_a_flattened_batch(kind, packing):
    torch._dynamo.reset()
    ours, stock = _pair(kind, num_hidden_layers=1)
    _assert_as_separate_runs(torch.compile(ours, backend="eager", fullgraph=True), stock, packing)


@pytest.mark.slow
def test_a_compiled_model():
    ours, stock = _pair("mixtral")
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    _assert_alike([compiled, stock], RIGHT > 0, attention_mask=RIGHT, use_cache=False)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_pretrained_model(kernel, cache):
    """It is downloaded from the Hugging Face hub."""
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    texts = ["Rows of different lengths are best kept end to end, because", "A graph is"]
    inputs, outcomes = tokenizer(texts, return_tensors="pt", padding=True), []
    for implementation in ("jagged_ops", "sdpa"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=implementation
        )
        tokens = model.generate(**inputs, max_new_tokens=20, cache_implementation=cache)
        result = model(**inputs, labels=inputs.input_ids)
        outcomes.append(
            [tokens, result.logits, *torch.autograd.grad(result.loss, model.parameters())]
        )
    assert_close(*outcomes, rtol=1e-3, atol=1e-3)
    assert kernel.call_count >= 21 * 6
