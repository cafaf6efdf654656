import numpy as np
import pytest
from frontends import TORCH

from examples import experts, next_movie


@pytest.mark.parametrize("example", [next_movie, experts])
def test_losses_fall_and_agree(example):
    runs = example.main(8)
    assert runs["jax"].losses[-1] < 0.95 * runs["jax"].losses[0]
    np.testing.assert_allclose(runs["torch"].losses, runs["jax"].losses, rtol=1e-4)


def test_no_token_is_dropped_when_all_choose_the_same_experts():
    rng = np.random.default_rng(0)
    shapes = {
        "up": (experts.EXPERTS, 3, 4),
        "bias": (experts.EXPERTS, 4),
        "down": (experts.EXPERTS, 4, 3),
    }
    weights = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    weights["router"] = np.tile(np.isin(np.arange(experts.EXPERTS), [2, 5]), (3, 1)).astype(float)
    x = rng.random((50, 3))
    answers = np.tanh(x @ weights["up"] + weights["bias"][:, None]) @ weights["down"]
    actual = experts.expert_layer(TORCH.lib, TORCH.ops, TORCH.arrays(weights), TORCH.array(x))
    TORCH.assert_close(actual, answers[[2, 5]].mean(0), atol=1e-12)
