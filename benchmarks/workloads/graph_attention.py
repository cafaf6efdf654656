"""A graph attention layer on the MovieLens user-movie graph: `python -m examples.graph_attention`.

Every rating is an edge in both directions. Each node attends to its neighbours, and a rating is
predicted from the features of its two ends. No array has a row of features for each edge.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from examples import movielens
from examples.stand_ins import STAND_INS
from examples.training import Arrays, Run, compare

HEADS, WIDTH = 4, 16


def loss(lib: Any, ops: Any, weights: Arrays, graph: Arrays) -> Any:
    sources, targets, x = graph["sources"], graph["targets"], weights["nodes"]
    nodes = len(x)
    messages = (x @ weights["project"]).reshape(nodes, HEADS, WIDTH)
    sending, receiving = ((messages * weights[k]).sum(-1) for k in ("send", "receive"))
    scores = ops.index_select(sending, 0, sources) + ops.index_select(receiving, 0, targets)
    attention = ops.segment_softmax(0.6 * scores + 0.4 * abs(scores), targets, nodes)  # Leaky ReLU.
    heard = ops.gather_reduce(messages, sources, targets, nodes, weights=attention)
    x = x + lib.tanh(heard.reshape(nodes, HEADS * WIDTH))
    predicted = 3.5 + ops.gather_dot(x, graph["users"], x, graph["movies"])
    return ((predicted - graph["ratings"]) ** 2).mean()


def main(steps: int = 30) -> dict[str, Run]:
    data, rng = movielens.load(), np.random.default_rng(0)
    shuffled = rng.permutation(len(data.ratings))  # Real edge lists come in no order.
    users, movies = data.users[shuffled], data.user_count + data.movies[shuffled]
    graph = {
        "users": users,
        "movies": movies,
        "ratings": data.ratings[shuffled],
        "sources": np.concatenate([users, movies]),
        "targets": np.concatenate([movies, users]),
    }
    features = HEADS * WIDTH
    shapes = {
        "nodes": (data.user_count + data.movie_count, features),
        "project": (features, features),
        "send": (HEADS, WIDTH),
        "receive": (HEADS, WIDTH),
    }
    weights = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    title = f"Graph attention over {2 * len(users):,} MovieLens edges (GroupLens): squared error"
    return compare(title, loss, weights, [graph] * steps, 0.005, STAND_INS)


if __name__ == "__main__":
    main()
