"""The inputs that workloads run on."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from parity._tree import NDArray, dtype_of

DISTRIBUTIONS = ("lognormal", "tiny", "giant")


@dataclass(frozen=True)
class Data:
    """By default 16,384 segments, about 533,000 rows and 64 float32 columns: 137 MB."""

    width: int = 64
    dtype: str = "float32"
    # "tiny" has as many rows, in segments of 0 to 2. In "giant" one segment holds 90% of them.
    distribution: str = "lognormal"
    scale: float = 1

    def __str__(self) -> str:
        default = vars(Data())
        changed = [f"{k} {getattr(self, k)}" for k, v in default.items() if getattr(self, k) != v]
        return ", ".join(changed)

    def rng(self, stream: int = 0) -> np.random.Generator:
        return np.random.default_rng(stream)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))

    @cached_property
    def lengths(self) -> NDArray:
        rng = self.rng()
        lengths = np.minimum(rng.lognormal(2.9, 1.1, self.scaled(16_384)), 2048).astype(np.int64)
        rows = int(lengths.sum())
        if self.distribution == "tiny":
            return rng.integers(0, 3, rows)
        if self.distribution == "giant":
            lengths //= 10
            lengths[len(lengths) // 2] += rows - lengths.sum()
        return lengths

    @property
    def segments(self) -> int:
        return len(self.lengths)

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    @property
    def offsets(self) -> NDArray:
        return np.concatenate([[0], np.cumsum(self.lengths)])

    @property
    def sorted_ids(self) -> NDArray:
        return np.repeat(np.arange(self.segments), self.lengths)

    @property
    def shuffled_ids(self) -> NDArray:
        return self.rng(1).permutation(self.sorted_ids)

    def normal(self, *shape: Any, stream: int = 2) -> NDArray:
        return (
            self.rng(stream)
            .standard_normal(shape, np.float32)
            .astype(dtype_of(self.dtype), copy=False)
        )

    def values(self, stream: int = 2) -> NDArray:
        return self.normal(self.rows, self.width, stream=stream)
