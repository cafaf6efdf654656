"""A next-movie sequence model on whole MovieLens histories: `python -m examples.next_movie`.

Histories hold from 20 to 2,391 movies, and none is cut or padded to the longest. A batch has a
fixed number of rows and of segments, so JAX compiles once: rows left over are slack, and segments
left over are empty. One causal attention layer scores the true next movie against a random one.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from examples import movielens
from examples.training import Arrays, Run, compare

HEADS, WIDTH = 2, 32
ROWS, SEGMENTS = 8192, 96


def loss(lib: Any, ops: Any, weights: Arrays, batch: Arrays) -> Any:
    offsets, table = batch["offsets"], weights["movies"]
    places = ops.offsets_to_positions(offsets, ROWS)
    x = ops.index_select(table, 0, batch["watched"])
    q, k, v = ((x @ weights[name]).reshape(ROWS, HEADS, WIDTH) for name in "qkv")
    heard = ops.jagged_attention(q, k, v, offsets, causal=True)
    x = x + lib.tanh(heard.reshape(ROWS, HEADS * WIDTH) @ weights["mix"])
    true, random = (ops.index_select(table, 0, batch[name]) for name in ("next", "random"))
    surprise = lib.log1p(lib.exp((x * (random - true)).sum(-1)))
    return (surprise * (places >= 0)).sum() / offsets[-1]


def batches(data: movielens.MovieLens, rng: np.random.Generator) -> Iterator[Arrays]:
    """Fills each batch with as many whole histories as fit."""
    histories = np.split(data.movies, data.user_offsets[1:-1])
    while True:
        drawn = [histories[user] for user in rng.choice(data.user_count, SEGMENTS, replace=False)]
        lengths = np.array([len(history) - 1 for history in drawn])
        fits = np.cumsum(lengths) <= ROWS
        chosen, slack = drawn[: fits.sum()], np.zeros(ROWS - lengths[fits].sum(), np.int32)
        yield {
            "offsets": movielens.offsets_of(lengths * fits),
            "watched": np.concatenate([*(history[:-1] for history in chosen), slack]),
            "next": np.concatenate([*(history[1:] for history in chosen), slack]),
            "random": rng.integers(0, data.movie_count, ROWS, np.int32),
        }


def main(steps: int = 40) -> dict[str, Run]:
    data, rng, features = movielens.load(), np.random.default_rng(0), HEADS * WIDTH
    shapes = {"movies": (data.movie_count, features)}
    shapes |= dict.fromkeys(("q", "k", "v", "mix"), (features, features))
    weights = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    title = "The next movie in whole MovieLens histories (GroupLens): pairwise logistic loss"
    chosen = [batch for _, batch in zip(range(steps), batches(data, rng))]
    return compare(title, loss, weights, chosen, 0.01)


if __name__ == "__main__":
    main()
