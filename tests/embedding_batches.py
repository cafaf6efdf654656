"""Inputs for the tests of embedding tables."""

import numpy as np

from parity._tree import dtype_of


def batch_of(heights, size, seed=0, longest=6):
    """Indices, some of them padding, and offsets, for features with tables of `heights` rows."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, longest, (len(heights), size))
    ids = [rng.integers(-1, height, own.sum()) for height, own in zip(heights, lengths)]
    return np.concatenate(ids).astype(np.int32), np.append(0, lengths.cumsum()).astype(np.int32)


def whole_numbers(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype_of(dtype))
