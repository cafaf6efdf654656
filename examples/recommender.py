"""A small recommender on MovieLens: `python -m examples.recommender`.

It predicts how users rate their ten latest movies, from the movies that they liked and disliked
before. Each step goes through keyed select, `index_select`, `scatter` and regroup.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from examples import movielens
from examples.stand_ins import STAND_INS
from examples.training import Arrays, Run, compare

BATCH, WIDTH, HIDDEN, TARGETS = 256, 32, 64, 10
KEYS = ("liked", "disliked")


def loss(capacity: int, lib: Any, ops: Any, weights: Arrays, batch: Arrays) -> Any:
    # The histories of the batch's users, out of everyone's. `capacity` fixes shapes under jit.
    everyone = len(batch["lengths"]) // len(KEYS)
    histories = batch["movies"], batch["lengths"], batch["offsets"]
    movies, lengths, strengths = ops.keyed_jagged_index_select_dim1(
        *histories, batch["users"], everyone, batch["strengths"], capacity
    )

    # Pool each history. The slack rows at the end fall into one more group, which is dropped.
    bags = len(KEYS) * BATCH
    bag_of_row = lib.searchsorted(lengths.cumsum(0), lib.arange(capacity), side="right")
    embedded = ops.index_select(weights["history"], 0, movies) * strengths[:, None]
    sums, peaks = (
        ops.scatter(embedded, bag_of_row, 0, bags + 1, how)[:bags] for how in ("sum", "max")
    )
    means = sums / lengths.clip(1)[:, None]

    # One [BATCH, keys * WIDTH] array for each kind of pooling, regrouped for the two towers.
    pooled = [lib.concatenate([x[:BATCH], x[BATCH:]], axis=1) for x in (means, peaks)]
    names = [[f"{key} {how}" for key in KEYS] for how in ("mean", "max")]
    groups = [["liked mean", "liked max", "disliked max"], ["liked mean", "disliked mean"]]
    taste, mood = ops.regroup_keyed_tensor(pooled, names, [[WIDTH, WIDTH]] * 2, groups)

    user = lib.tanh(taste @ weights["hidden"]) @ weights["out"]
    target = ops.index_select(weights["target"], 0, batch["targets"].reshape(-1))
    target = target.reshape(BATCH, TARGETS, WIDTH + 1)
    predicted = (user[:, None] * target[..., 1:]).sum(-1) + target[..., 0] + mood @ weights["mood"]
    return ((3.5 + predicted - batch["ratings"]) ** 2).mean()


def make_batches(data: movielens.MovieLens, steps: int) -> tuple[list[Arrays], int]:
    """The batches, and a capacity that holds any of them."""
    latest = data.user_offsets[1:, None] - TARGETS + np.arange(TARGETS)
    earlier = np.setdiff1d(np.arange(len(data.users)), latest)
    # Key-major, as in a KeyedJaggedTensor: all users' liked movies, then all users' disliked ones.
    bags = (data.ratings[earlier] < 3.5) * data.user_count + data.users[earlier]
    rows = earlier[np.argsort(bags, kind="stable")]
    lengths = np.bincount(bags, minlength=len(KEYS) * data.user_count).astype(np.int32)
    histories = {
        "movies": data.movies[rows],
        "strengths": np.abs(data.ratings[rows] - 3.25),
        "lengths": lengths,
        "offsets": movielens.offsets_of(lengths),
    }
    rng = np.random.default_rng(0)
    picks = [
        rng.choice(data.user_count, BATCH, replace=False).astype(np.int32) for _ in range(steps)
    ]
    batches: list[Arrays] = [
        histories
        | {
            "users": users,
            "targets": data.movies[latest[users]],
            "ratings": data.ratings[latest[users]],
        }
        for users in picks
    ]
    return batches, max(int(lengths.reshape(len(KEYS), -1)[:, users].sum()) for users in picks)


def main(steps: int = 60) -> dict[str, Run]:
    data, rng = movielens.load(), np.random.default_rng(1)
    shapes = {
        "history": (data.movie_count, WIDTH),
        "target": (data.movie_count, WIDTH + 1),
        "hidden": (3 * WIDTH, HIDDEN),
        "out": (HIDDEN, WIDTH),
        "mood": (2 * WIDTH, 1),
    }
    weights = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    batches, capacity = make_batches(data, steps)
    title = f"A recommender on {len(data.ratings):,} MovieLens ratings (GroupLens): squared error"
    return compare(title, partial(loss, capacity), weights, batches, 0.003, STAND_INS)


if __name__ == "__main__":
    main()
