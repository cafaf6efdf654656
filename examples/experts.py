"""A top-2 expert layer that drops no token, in torch: `python -m examples.experts`.

A token is a MovieLens (GroupLens) user and movie, and the layer predicts the rating.
`gated_experts` runs every expert on just its own tokens, however many, and gives each token the
weighted sum of its two results.
"""

from __future__ import annotations

import time

import torch
from torch import Tensor, nn
from torch.nn import functional

import ops_torch
from examples import movielens

EXPERTS, CHOICES, WIDTH, HIDDEN, TOKENS = 16, 2, 64, 128, 2048


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        # Each expert's weights have the layout of nn.Linear's.
        self.up = nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN**0.5)

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).topk(CHOICES)
        return self.consult(x, chosen, scores.softmax(1))

    def consult(self, x: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
        return ops_torch.gated_experts(
            x, chosen, gates, self.up, self.down, activation=functional.silu, transposed=True
        )


class Model(nn.Module):
    def __init__(self, users: int, movies: int, experts: type[Experts] = Experts) -> None:
        super().__init__()
        self.users = nn.Parameter(0.01 * torch.randn(users, WIDTH))
        self.movies = nn.Parameter(0.01 * torch.randn(movies, WIDTH))
        self.experts, self.read = experts(), nn.Linear(WIDTH, 1)

    def loss(self, rows: Tensor) -> Tensor:
        """The mean squared error on these ratings."""
        data = movielens.load()
        users, movies, ratings = (
            torch.from_numpy(x)[rows] for x in (data.users, data.movies, data.ratings)
        )
        x = functional.embedding(users, self.users) + functional.embedding(movies, self.movies)
        return functional.mse_loss(3.5 + self.read(self.experts(x))[:, 0], ratings)


def main(epochs: int = 2) -> float:
    torch.manual_seed(0)
    data = movielens.load()
    model, rows = Model(data.user_count, data.movie_count), torch.randperm(len(data.ratings))
    held_out, known = rows[: len(rows) // 10], rows[len(rows) // 10 :]
    optimizer = torch.optim.Adam(model.parameters(), 0.002, fused=True)

    start = time.perf_counter()
    for epoch in range(epochs):
        for batch in known[torch.randperm(len(known))].split(TOKENS):
            optimizer.zero_grad()
            loss = model.loss(batch)
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: squared error {loss.item():.3f}")
    print(f"Trained in {time.perf_counter() - start:.1f} s")

    with torch.no_grad():
        error = model.loss(held_out).sqrt().item()
    print(f"RMSE on held-out ratings: {error:.3f}; of the mean rating: {data.ratings.std():.3f}")
    return error


if __name__ == "__main__":
    main()
