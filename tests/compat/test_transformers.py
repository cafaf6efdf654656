"""transformers' models on "jagged_ops", against the stock attention and experts."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import ops_torch
from ops_torch._integrations.transformers import attention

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
IDS = torch.randint(2, 50, (3, 12), generator=torch.Generator().manual_seed(0))
RIGHT = (torch.arange(12) < torch.tensor([[12], [7], [1]])).long()
MASKS = {"none": None, "left": RIGHT.flip(1), "right": RIGHT, "holes": (IDS % 4 != 0).long()}

every_model = pytest.mark.parametrize("kind", MODELS)


@pytest.fixture(autouse=True)
def kernel():
    ops_torch.compat.transformers.register()
    with mock.patch.object(attention, "jagged_attention", wraps=ops_torch.jagged_attention) as spy:
        yield spy


def _pair(kind, auto=transformers.AutoModelForCausalLM, **changes):
    """The same weights on our functions and on the stock ones."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    models = []
    for name in ("jagged_ops", "eager"):
        torch.manual_seed(0)
        names = {"attn_implementation": name, "experts_implementation": name}
        models.append(auto.from_config(copy.deepcopy(config), **names).eval())
        for key, x in models[-1].named_parameters():
            if key.endswith("bias"):
                torch.nn.init.normal_(x, std=0.3)
    return models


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
    _assert_alike(_pair(kind), slice(None) if mask is None else mask > 0, attention_mask=mask)
    if padding in ("none", "left") or (kind, padding) == ("llama", "right"):
        assert kernel.call_count >= 2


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


def test_a_model_with_its_own_attention_is_refused():
    with pytest.raises(ValueError, match="bloom has its own attention"):
        _pair("bloom")[0](IDS)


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
    for own in ("jagged_ops", "sdpa"):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation=own)
        tokens = model.generate(**inputs, max_new_tokens=20, cache_implementation=cache)
        result = model(**inputs, labels=inputs.input_ids)
        outcomes.append(
            [tokens, result.logits, *torch.autograd.grad(result.loss, model.parameters())]
        )
    assert_close(*outcomes, rtol=1e-3, atol=1e-3)
    assert kernel.call_count >= 21 * 6
