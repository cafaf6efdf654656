import numpy as np
import pytest

from examples import graph_attention, jax_ratings, movielens, pyg_ratings, recommender


@pytest.mark.parametrize(("example", "steps"), [(recommender, 12), (graph_attention, 3)])
def test_losses_fall_and_agree(example, steps):
    runs = example.main(steps)
    assert runs["jax"].losses[-1] < runs["jax"].losses[0]
    assert len(runs) == 4
    for run in runs.values():
        np.testing.assert_allclose(run.losses, runs["jax"].losses, rtol=1e-4)


@pytest.mark.parametrize("example", [pyg_ratings, jax_ratings])
def test_graph_models_beat_the_mean_rating(example):
    assert example.main() < 0.97 * movielens.load().ratings.std()
