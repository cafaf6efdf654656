"""Sizes that reach each kernel of the matrix ops: both tile sizes, pieces, runs and slices."""

from functools import partial

import numpy as np
import pytest
import torch
from emulator import EMULATED
from support.attention_checks import assert_agrees, random_case
from support.cuda_device import DEVICE, cpu_kernels
from support.matrix_checks import (
    MIXED,
    assert_attention,
    assert_exact_products,
    assert_long_sums_do_not_drift,
    assert_mixed_attention,
    assert_mixed_products,
    assert_shared_weights_equal_a_loop,
    assert_the_mask_hides,
    assert_views_of_heads_give_the_same_bits,
    assert_views_of_weights_give_the_same_bits,
    attend_in_torch,
)

import ops_torch
from parity._frameworks import load

# With so many more segments, the forward pass does not cut the keys into parts.
UNCUT = 8 if EMULATED else 512


@pytest.mark.parametrize(
    ("dtype", "lengths", "depth", "width"),
    [
        ("float32", [260, 1], 72, 132),
        ("bfloat16", [260, 1], 72, 136),
        ("float16", [65, 0, 3], 33, 47),
        ("float64", [65, 0, 3], 33, 46),
        ("bfloat16", [3, 1100, 2100], 17, 24),
        ("float32", [3, 6], 2100, 8),
        ("float16", [3, 6], 2100, 8),
        ("bfloat16", [70, 2], 2120, 16),
        ("float16", [131, 0, 70], 264, 67),
        ("float32", [600, 0, 257, 256, 1], 3, 2),
    ],
)
def test_products(dtype, lengths, depth, width):
    assert_exact_products(dtype, lengths, depth, width, DEVICE)


@pytest.mark.parametrize(
    ("dtype", "depth", "width", "activation"),
    [
        ("float16", 64, 64, "softmax"),
        ("bfloat16", 128, 72, "softmax"),
        ("float16", 67, 5, "silu"),
        ("bfloat16", 136, 24, "softmax"),
        ("bfloat16", 3, 131, "silu"),
        ("float32", 68, 130, "softmax"),
        ("float64", 8, 66, "silu"),
    ],
)
def test_attention(dtype, depth, width, activation):
    options = {"activation": activation, "causal": True}
    assert_attention(dtype, [30, 4, 0], [70, 1, 2], depth, width, DEVICE, **options)


@pytest.mark.parametrize(
    ("dtype", "depth", "width"),
    [(torch.bfloat16, 24, 19), (torch.float32, 21, 20), (torch.float32, 3, 2)],
    ids=str,
)
def test_views_of_weights(dtype, depth, width):
    assert_views_of_weights_give_the_same_bits(dtype, [9, 1], depth, width, DEVICE)


@pytest.mark.parametrize("width", [5, 8])
def test_views_of_heads(width):
    assert_views_of_heads_give_the_same_bits(torch.bfloat16, width, DEVICE)


@pytest.mark.parametrize(("dtype", "stored"), MIXED, ids=str)
def test_mixed_floats(dtype, stored):
    for sizes in (([9, 1], 24, 19), ([300, 1], 3, 2)):
        assert_mixed_products(dtype, stored, *sizes, DEVICE)
    for width in (5, 8):
        assert_mixed_attention(dtype, stored, 7, width, DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("name", "bad"), [("q", np.inf), ("k", np.nan), ("v", np.nan), ("d_out", np.inf)]
)
def test_the_mask_hides_nan_and_infinity(dtype, name, bad):
    attend = partial(attend_in_torch, device=DEVICE, dtype=dtype, causal=True)
    assert_the_mask_hides(attend, name, bad, 70, 37)


def test_sums_of_several_runs():
    assert_long_sums_do_not_drift(partial(attend_in_torch, device=DEVICE, empty=UNCUT), 8300, 1e-5)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_over_several_tiles(causal):
    options = {"activation": "softmax", "causal": causal}
    assert_attention("bfloat16", [150, 0, 70], [200, 9, 66], 16, 8, DEVICE, **options)


@pytest.mark.parametrize("counts", [(3, 8300), (8300, 3)])
def test_halves_over_several_runs(counts):
    """The scores rise from run to run, so that earlier totals have to be scaled."""
    rng = np.random.default_rng(0)
    q, k, v, d_out = (rng.integers(-8, 9, (counts[i], 1, 8)) / 8 for i in (0, 1, 1, 0))
    k[-100:] *= 3
    halves = attend_in_torch(q, k, v, d_out, DEVICE, torch.float16, UNCUT)
    with cpu_kernels():
        expected = attend_in_torch(q, k, v, d_out)
    for found, wanted in zip(halves, expected):
        np.testing.assert_allclose(found, wanted, atol=4e-3 * np.abs(wanted).max())


MASKS = ("causal", "window", "kv_lengths", "num_targets", "context", "return_lse", "activation")


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("only", [MASKS, None], ids=["masks", "any"])
@pytest.mark.parametrize("lengths", [([70, 0, 9], [140, 2, 5]), ([2], [600])], ids=str)
def test_random_options_of_attention(lengths, only, seeds):
    """Halves with masks alone have kernels of their own. Few queries have their keys cut."""
    for seed in seeds:
        dtype = "bfloat16" if only else ("float32", "float16", "float64")[seed % 3]
        assert_agrees(random_case(seed, *lengths, dtype, only), [load("torch", DEVICE)])


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.slow)], ids=["few", "many"]
)
@pytest.mark.parametrize("depth", [16, 72])
def test_random_modifiers_in_halves(depth, seeds):
    for seed in seeds:
        dtype = ("bfloat16", "float16")[seed % 2]
        case = random_case(seed, [70, 0, 9], [140, 2, 5], dtype, depths=[depth])
        assert_agrees(case, [load("torch", DEVICE)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_gradient_of_a_bias_is_summed_exactly(dtype):
    """Each segment adds one term to each column, and at a score of 0 silu's slope is a half."""
    tiny = torch.finfo(dtype).smallest_normal / 4
    terms = [[2.0**100, tiny, np.inf, np.inf], [3, tiny, 1, -np.inf], [-(2.0**100), 0, 1, 1]]
    v = 2 * torch.tensor(terms, dtype=dtype, device=DEVICE)[..., None]
    bias, x = torch.zeros(4, 1, dtype=dtype, device=DEVICE, requires_grad=True), torch.zeros_like(v)
    offsets = torch.arange(4, device=DEVICE)
    ops_torch.jagged_attention(
        x, x, v, offsets, activation="silu", position_bias=bias
    ).sum().backward()
    np.testing.assert_array_equal(bias.grad[:, 0].cpu(), [3, 2 * tiny, np.inf, np.nan])


def test_shared_weights():
    assert_shared_weights_equal_a_loop(DEVICE)


@pytest.mark.parametrize("size", [9, 512])
def test_a_batch_with_shared_weights_names_its_first_bad_element(size):
    offsets = torch.tensor([0, 1, 2], device=DEVICE).repeat(size, 1)
    offsets[5, 2], offsets[7, 1] = 0, 2**40
    x, w = torch.ones(2, 3, device=DEVICE), torch.ones(2, 3, 3, device=DEVICE)
    with pytest.raises(ValueError, match=r"offsets\[2\] = 0 .*batch element 5"):
        torch.vmap(lambda element_offsets: ops_torch.jagged_matmul(x, element_offsets, w))(offsets)
        ops_torch.check_errors()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_swapped_weights(fw, dtype):
    rng, offsets = np.random.default_rng(0), np.array([0, 3, 8], np.int32)
    x, weights = (rng.integers(-2, 3, shape) for shape in ((8, 40), (2, 24, 40)))
    arrays = [fw.array(x, dtype), fw.array(offsets), fw.array(weights, dtype)]

    def product(x, offsets, weights):
        return fw.ops.jagged_matmul(x, offsets, weights.mT)

    if fw.name == "jax":
        found = fw.compile(product)(*arrays)
    else:
        found = product(*(array.to(DEVICE) for array in arrays))
    fw.assert_equal(found, np.concatenate([x[:3] @ weights[0].T, x[3:] @ weights[1].T]))
