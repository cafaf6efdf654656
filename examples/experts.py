"""A top-2 expert layer that drops no token: `python -m examples.experts`.

A token is a MovieLens user and movie, and the layer predicts the rating. `group_by` sorts the
tokens' choices by expert, `jagged_matmul` runs every expert on just its own rows, however many, and
`gather_reduce` gives each token the weighted sum of its two results.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from examples import movielens
from examples.training import Arrays, Run, compare

EXPERTS, CHOICES, WIDTH, HIDDEN, TOKENS = 8, 2, 64, 128, 4096


def expert_layer(lib: Any, ops: Any, weights: Arrays, x: Any) -> Any:
    tokens = lib.arange(len(x) + 1)
    scores, rows = ops.segment_topk(
        (x @ weights["router"]).reshape(-1), offsets=tokens * EXPERTS, k=CHOICES
    )
    gates = ops.segment_softmax(scores.reshape(-1), offsets=tokens * CHOICES)
    order, offsets = ops.group_by(rows.reshape(-1) % EXPERTS, EXPERTS)
    routed = ops.index_select(x, 0, order // CHOICES)
    hidden = lib.tanh(ops.jagged_matmul(routed, offsets, weights["up"], bias=weights["bias"]))
    answers = ops.jagged_matmul(hidden, offsets, weights["down"])
    places = ops.invert_permutation(order)
    return ops.gather_reduce(answers, places, offsets=tokens * CHOICES, weights=gates)


def loss(lib: Any, ops: Any, weights: Arrays, batch: Arrays) -> Any:
    user, movie = (ops.index_select(weights[name], 0, batch[name]) for name in ("users", "movies"))
    predicted = 3.5 + expert_layer(lib, ops, weights, user + movie) @ weights["read"]
    return ((predicted - batch["ratings"]) ** 2).mean()


def main(steps: int = 40) -> dict[str, Run]:
    data, rng = movielens.load(), np.random.default_rng(0)
    shapes = {
        "users": (data.user_count, WIDTH),
        "movies": (data.movie_count, WIDTH),
        "router": (WIDTH, EXPERTS),
        "up": (EXPERTS, WIDTH, HIDDEN),
        "bias": (EXPERTS, HIDDEN),
        "down": (EXPERTS, HIDDEN, WIDTH),
        "read": (WIDTH,),
    }
    weights = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    batches = [
        {"users": data.users[rows], "movies": data.movies[rows], "ratings": data.ratings[rows]}
        for rows in rng.integers(0, len(data.ratings), (steps, TOKENS))
    ]
    title = f"{CHOICES} of {EXPERTS} experts for each MovieLens rating (GroupLens): squared error"
    return compare(title, loss, weights, batches, 0.005)


if __name__ == "__main__":
    main()
