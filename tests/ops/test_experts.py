"""`gated_experts` with its default activation, which the parity cases leave out."""

import numpy as np
import pytest
import torch

RNG = np.random.default_rng(0)
TOKENS, GATES, UP, DOWN = (
    RNG.standard_normal(shape).astype(np.float32) / 2
    for shape in ((7, 6), (7, 2), (4, 6, 10), (4, 5, 3))
)
CHOSEN = RNG.integers(0, 4, (7, 2))


def by_token(tokens):
    first, second = torch.einsum("td,tkdm->tkm", tokens, torch.tensor(UP[CHOSEN])).chunk(2, -1)
    hidden = first * first.sigmoid() * second * torch.tensor(GATES)[..., None]
    return torch.einsum("tkh,tkhc->tc", hidden, torch.tensor(DOWN[CHOSEN]))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.03)])
def test_swiglu(fw, dtype, tolerance):
    def layer(tokens):
        matrices = fw.array(UP, dtype), fw.array(DOWN, dtype)
        return fw.ops.gated_experts(tokens, fw.array(CHOSEN), fw.array(GATES), *matrices)

    tokens, given = torch.tensor(TOKENS, requires_grad=True), fw.array(TOKENS, dtype)
    (expected := by_token(tokens)).sum().backward()
    assert layer(given).dtype == given.dtype
    fw.assert_close(layer(given), expected.detach().numpy(), atol=tolerance)
    fw.assert_close(fw.grad(layer, given), tokens.grad.numpy(), atol=tolerance)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"experts": CHOSEN[:3]}, "experts to have 7"),
        ({"gates": GATES[:, :1]}, "gates to have shape"),
        ({"up": UP[:, :5]}, "up to have 6 entries"),
        ({"up": UP[..., :9]}, "an even number of outputs"),
        ({"down": DOWN[:3]}, "down to have 4"),
        ({"down": DOWN[:, :4]}, "down to have 5 entries"),
        ({"up_bias": UP[:, 0, :3]}, "up_bias to have shape"),
    ],
)
def test_mistakes_are_named(fw, changed, message):
    given = {"tokens": TOKENS, "experts": CHOSEN, "gates": GATES, "up": UP, "down": DOWN} | changed
    with pytest.raises(ValueError, match=f"gated_experts: .*{message}"):
        fw.ops.gated_experts(**{name: fw.array(x) for name, x in given.items()})
