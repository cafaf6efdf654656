import numpy as np
import pytest

from examples import (
    flax_recommender,
    graph_attention,
    jax_ratings,
    movielens,
    pyg_ratings,
    recommender,
)


def test_graph_attention_losses_fall_and_agree():
    runs = graph_attention.main(3)
    assert runs["jax"].losses[-1] < runs["jax"].losses[0]
    assert len(runs) == 4
    for run in runs.values():
        np.testing.assert_allclose(run.losses, runs["jax"].losses, rtol=1e-4)


@pytest.mark.parametrize("example", [pyg_ratings, jax_ratings])
def test_graph_models_beat_the_mean_rating(example):
    assert example.main() < 0.97 * movielens.load().ratings.std()


@pytest.mark.parametrize("example", [recommender, flax_recommender])
def test_recommenders_beat_the_mean_rating(example):
    assert example.main() < 0.88 * movielens.load().ratings.std()
