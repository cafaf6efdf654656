"""Batches from columns as files and dataframes hold them, and the rows of hashed tables."""

import io

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from flax import nnx

import ops_jax.nn
import ops_torch

COLUMNS = {
    "seen": [[1, 2], None, [], [3, None, 4], [5]],
    "other": [0] * 5,
    "user": [7, 3, None, 7, 0],
}
FEATURES = ["user", "seen"]
EXPECTED = [[7, 3, 7, 0, 1, 2, 3, 4, 5], [0, 1, 2, 2, 3, 4, 6, 6, 6, 8, 9]]


def as_lists(arrays):
    return [x.tolist() for x in arrays]


def parquet(write):
    write(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


WRITERS = {
    "pyarrow": lambda file: pq.write_table(pa.table(COLUMNS), file, row_group_size=2),
    "pandas": pd.DataFrame(COLUMNS).to_parquet,
    "polars": pl.DataFrame(COLUMNS).write_parquet,
}


@pytest.mark.parametrize("read", [pq.read_table, pd.read_parquet, pl.read_parquet])
@pytest.mark.parametrize("writer", WRITERS)
def test_parquet_files(fw, writer, read):
    assert as_lists(fw.ops.embedding.batch(read(parquet(WRITERS[writer])), FEATURES)) == EXPECTED


def test_other_forms_of_columns(fw):
    batch, users = fw.ops.embedding.batch, pa.array(COLUMNS["user"])
    assert as_lists(batch(COLUMNS, FEATURES)) == EXPECTED
    assert as_lists(batch(pa.record_batch(COLUMNS), FEATURES)) == EXPECTED
    encoded = pa.ListArray.from_arrays(
        [0, 2, 2, 2, 5, 6], pa.array([1, 2, 3, None, 4, 5]).dictionary_encode()
    )
    for user in (
        users.dictionary_encode(),
        pd.Series(COLUMNS["user"], dtype="Int64").astype("category"),
    ):
        assert as_lists(batch({"user": user, "seen": encoded}, FEATURES)) == EXPECTED
    columns = {
        "jagged": fw.ops.Jagged.from_lists([[9], [1, 2], []], capacity=6)[1:],
        "sliced": pa.array([[9], [3], [4, 5], [9]], pa.large_list(pa.uint8()))[1:3],
        "single": fw.array([6, 7], "int32"),
        "matrix": np.array([[8, 9], [1, 1]]),
        "empty": pa.array([[], []]),
    }
    indices, offsets = as_lists(batch(columns, list(columns), capacity=13))
    assert indices == [1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 1, -1, -1]
    assert offsets == [0, 2, 2, 3, 5, 6, 7, 9, 11, 11, 11]
    assert as_lists(batch(pa.table(COLUMNS)[:0], FEATURES)) == [[], [0]]


def test_weights(fw):
    columns = {"seen": [[1, 2], None], "user": [7, 3], "stars": [[0.5, 2], []]}
    weights = fw.ops.embedding.batch(columns, FEATURES, weights={"seen": "stars"})[2]
    assert weights.tolist() == [1, 1, 0.5, 2]


@pytest.mark.parametrize(
    ("seen", "options", "words"),
    [
        (None, {}, "include 'seen'"),
        ([[1]], {}, "column 'seen' to have 2 rows"),
        (["a", "b"], {}, "column 'seen'"),
        (pa.array(["a", "b"]), {}, "column 'seen'.*string"),
        ([[0.5], [1]], {}, "column 'seen' to hold integers"),
        (pd.Series([2**60 + 1, None]), {"hashed": {"seen": 9}}, "column 'seen' to hold integers"),
        ([[[1]], [[2]]], {}, "column 'seen' to hold numbers"),
        (np.array([2**64 - 1, 0], np.uint64), {}, "column 'seen' to fit"),
        ([[1, 2], [3]], {"capacity": 4}, "capacity to hold 5 ids"),
        ([[1, 2], [3]], {"weights": {"seen": "user"}}, "column 'user' to have a weight for each"),
    ],
)
def test_an_error_names_the_column(fw, seen, options, words):
    columns = {"user": [7, 3]} | ({} if seen is None else {"seen": seen})
    with pytest.raises((TypeError, ValueError), match=words):
        fw.ops.embedding.batch(columns, FEATURES, **options)


def test_jax_compiles_nothing_and_refuses_ids_that_it_would_truncate(caplog):
    with jax.log_compiles():
        ops_jax.embedding.batch(pa.table(COLUMNS), FEATURES, capacity=23, hashed={"seen": 3})
    assert "ompil" not in caplog.text
    with pytest.raises(ValueError, match="column 'user' to fit int32, or be hashed"):
        ops_jax.embedding.batch({"user": [2**32 + 1]}, ["user"])


RAW = [0, 999, 1000, -1, -7, 2**31 - 1, 2**31, 2**32 + 5, 2**63 - 1, -(2**63)]
# The hash is a stored format, so these never change.
ROWS = [0, 999, 619, 1, 443, 191, 970, 721, 15, 713]


def test_the_hash_is_the_documented_one():
    def mix(x):
        x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
        x = (x ^ x >> 15) * 0x735A2D97 % 2**32
        return x ^ x >> 15

    hashes = [mix(x % 2**32 ^ mix((x >> 32) % 2**32 ^ 0x1E3779B9)) for x in RAW]
    assert [x if 0 <= x < 1000 else y % 1000 for x, y in zip(RAW, hashes)] == ROWS


def hashed_tables(name):
    """Each row holds its number."""
    shapes, options = {"raw": (1000, 1), "plain": (5, 1)}, {"hashed": {"raw": True}}
    if name == "torch":
        return ops_torch.nn.EmbeddingTables(
            shapes, init=lambda x: x.copy_(torch.arange(len(x))[:, None]), **options
        )
    options["init"] = lambda key, shape, dtype: jax.numpy.arange(shape[0], dtype=dtype)[:, None]
    return ops_jax.nn.EmbeddingTables(shapes, rngs=nnx.Rngs(0), **options)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_a_batch_gives_the_same_rows_in_both_frameworks(fw, dtype):
    tables = hashed_tables(fw.name)
    columns = {"raw": np.array(RAW).astype(dtype), "plain": [[-1, 3]] * len(RAW)}
    batch = tables.batch(columns, capacity=40)
    assert tables(*batch).tolist() == [[row, 3] for row in ROWS]


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_a_call_takes_raw_ids_too(fw, dtype):
    pairs = [
        (x, row) for x, row in zip(RAW, ROWS) if "64" in dtype or np.array(x).astype(dtype) == x
    ]
    ids, rows = zip(*pairs)
    offsets = np.arange(2 * len(ids) + 1, dtype=np.int32)
    with jax.enable_x64(True):
        tables = hashed_tables(fw.name)
        indices = fw.array(np.array([*ids, *[4] * len(ids), 77]).astype(dtype), dtype)
        assert tables(indices, fw.array(offsets)).tolist() == [[row, 4] for row in rows]
        bad = fw.array(np.array([*ids, *[5] * len(ids)]).astype(dtype), dtype)
        fw.assert_bad_data("'plain'", lambda: tables(bad, fw.array(offsets)))


def test_raw_ids_in_jax_without_x64_are_whole_or_refused():
    tables, offsets = hashed_tables("jax"), np.arange(2 * len(RAW) + 1)
    ids, jitted = np.array([*RAW, *[4] * (len(RAW) - 1), -1]), jax.jit(tables.__call__)
    expected = [[row, 4] for row in ROWS[:-1]] + [[ROWS[-1], 0]]
    assert tables(ids, offsets).tolist() == expected
    assert jitted(ids[..., None].view("uint32"), offsets).tolist() == expected
    with pytest.raises(Exception, match="raw ids may have been cut to 32 bits"):
        jitted(ids, offsets).block_until_ready()
    ids[-1] = 2**32 + 4
    with pytest.raises(Exception, match="'plain'"):
        tables(ids, offsets).block_until_ready()
    with jax.enable_x64(True), pytest.raises(Exception, match=f"'plain'.* = {2**32 + 4}"):
        tables(ids, offsets).block_until_ready()


def test_hashed_tables_train_the_rows_that_they_read():
    tables = hashed_tables("torch")
    tables(torch.tensor([RAW[-1], 2]), torch.arange(3)).sum().backward()
    assert (tables["raw"].grad + 0)[:, 0].nonzero().tolist() == [[ROWS[-1]]]
    tables = hashed_tables("jax")
    batch = np.array([-7, 2]), jax.numpy.arange(3)
    _, gradients = nnx.jit(ops_jax.nn.value_and_grad(lambda x: x(*batch).sum()))(tables)
    assert gradients["tables"]["raw"][...].nonzero()[0].tolist() == [ROWS[4]]
