"""Predicts MovieLens ratings in PyG, with one more line: `python -m examples.pyg_ratings`.

Users and movies are the nodes of one graph, and each rating that is trained on is an edge in both
directions. The ratings were collected by GroupLens.
"""

from __future__ import annotations

import time

import torch
from torch_geometric.nn import GATv2Conv, SAGEConv

from examples import movielens
from ops_torch.compat.pyg import accelerate, fusion_report


class Ratings(torch.nn.Module):
    def __init__(self, nodes: int, width: int = 32) -> None:
        super().__init__()
        self.features = torch.nn.Parameter(0.1 * torch.randn(nodes, width))
        self.first = SAGEConv(width, width)
        self.second = GATv2Conv(width, width // 2, heads=2)

    def forward(self, edge_index: torch.Tensor, pairs: torch.Tensor) -> torch.Tensor:
        x = self.features + self.second(self.first(self.features, edge_index).tanh(), edge_index)
        return 3.5 + (x.index_select(0, pairs[0]) * x.index_select(0, pairs[1])).sum(-1)


def main(steps: int = 30) -> float:
    """Returns the error on held-out ratings."""
    torch.manual_seed(0)
    data = movielens.load()
    pairs = torch.stack(
        [torch.tensor(data.users), data.user_count + torch.tensor(data.movies)]
    ).long()
    ratings = torch.tensor(data.ratings)
    held_out, seen = torch.randperm(len(ratings)).tensor_split([10_000])
    edge_index = torch.cat([pairs[:, seen], pairs[:, seen].flip(0)], 1)

    model = accelerate(Ratings(data.user_count + data.movie_count))  # The one line.

    optimizer, start = torch.optim.Adam(model.parameters(), 0.01), time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(edge_index, pairs[:, seen]), ratings[seen]).backward()
        optimizer.step()
    print(f"{(time.perf_counter() - start) / steps * 1e3:.0f} ms a step:", fusion_report(model))

    with torch.no_grad():
        error = (model(edge_index, pairs[:, held_out]) - ratings[held_out]).square().mean().sqrt()
    print(f"RMSE on held-out ratings: {error:.3f}; of their mean: {ratings[held_out].std():.3f}")
    return error.item()


if __name__ == "__main__":
    main()
