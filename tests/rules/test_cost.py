"""A call's cost follows the rows that it touches. These tests count bytes, and compare values."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from cost_checks import (
    allocations,
    assert_a_batch_equals_a_loop,
    assert_views_give_the_same_bits,
    call_on,
    is_indexed,
    with_few_rows_used,
    with_gaps,
)
from examples_of_ops import EXAMPLES, every_example, has_all_modes, one_example_each
from frontends import JAX, TORCH
from jax._src import compiler

from parity import _frameworks
from parity._runner import Tally, check_case

TABLE_ROWS, WIDTH, BATCH = 40_000, 16, 32
TABLE_BYTES = 4 * TABLE_ROWS * WIDTH
OFFSETS = np.array([0, 3, 3, 8], np.int32)

# Each reads 8 rows of a table.
LOOKUPS = {
    "index_select": lambda ops, table, ids, at: ops.index_select(table, 0, ids),
    "segment_broadcast": lambda ops, table, ids, at: ops.segment_broadcast(table, ids),
    "sum": lambda ops, table, ids, at: ops.gather_reduce(table, ids, offsets=at),
    "mean": lambda ops, table, ids, at: ops.gather_reduce(table, ids, offsets=at, reduce="mean"),
    "max": lambda ops, table, ids, at: ops.gather_reduce(table, ids, ids % 3, 3, reduce="max"),
    "gather_dot": lambda ops, table, ids, at: ops.gather_dot(table, ids, table, ids // 2),
}
every_lookup = pytest.mark.parametrize("name", LOOKUPS)


def table_and_ids(fw, *batch):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, TABLE_ROWS, (*batch, 8), np.int32)
    ids[..., 0] = 77  # Some row is read by all.
    return fw.array(rng.normal(size=(TABLE_ROWS, WIDTH)).astype(np.float32)), fw.array(ids)


def lookup(fw, name):
    return lambda table, ids: LOOKUPS[name](fw.ops, table, ids, fw.array(OFFSETS))


def expected_gradient(name, *batch):
    """That of the sum of squares, element by element."""
    table, ids = table_and_ids(TORCH, *batch)

    def loss(table):
        return sum((lookup(TORCH, name)(table, own) ** 2).sum() for own in ids.flatten(0, -2))

    return TORCH.grad(loss, table).numpy()


@every_example()
@pytest.mark.parametrize("width", [1, 3, 20])
def test_views_give_the_same_bits(example, width):
    assert_views_give_the_same_bits(example, "cpu", trailing=(width,), lengths="giant", giant=600)


@every_example()
def test_views_are_not_copied(example):
    function, arrays = call_on("cpu", example.case(trailing=(4,)))
    views = [with_gaps(x) for x in arrays]
    assert allocations(lambda: function(*views)) == allocations(lambda: function(*arrays))


def test_a_copy_would_be_counted():
    x, offsets = torch.ones(4, 50), torch.tensor([0, 50])
    assert x.nbytes in allocations(lambda: TORCH.ops.segment_sum(x.T, offsets=offsets))


@every_example()
def test_a_batch_equals_a_loop(example):
    assert_a_batch_equals_a_loop(example, "cpu")


@one_example_each(has_all_modes)
def test_second_derivatives_of_a_batch_equal_those_of_a_loop(example):
    assert_a_batch_equals_a_loop(example, "cpu", size=2, order=2)


@pytest.mark.parametrize("example", [x for x in EXAMPLES if is_indexed(x)], ids=str)
def test_parity_with_few_rows_used(example):
    tally, frameworks = Tally(), [_frameworks.load("jax"), _frameworks.load("torch")]
    check_case(with_few_rows_used(example), frameworks, tally, every_mode=False)
    assert tally.failures == [] and tally.runs["same bits"] == 1


@pytest.mark.parametrize("name", ["segment_softmax", "segment_cumsum", "segment_argsort"])
def test_unused_segments_take_no_memory(name):
    """An offset for each would take a terabyte."""
    x, ids = torch.tensor([3.0, 1.0, 2.0]), torch.tensor([2**37, 5, 2**37])
    op = TORCH.function(name)
    assert torch.equal(op(x, ids, 2**38), op(x, torch.tensor([1, 0, 1]), 2))


@every_lookup
@pytest.mark.parametrize("batch", [(BATCH,), (4, 8)], ids=str)
def test_a_shared_table_gets_one_gradient(fw, name, batch):
    table, ids = table_and_ids(fw, *batch)

    def gradient(table):
        mapped = partial(lookup(fw, name), table)
        for _ in batch:
            mapped = fw.vmap(mapped)
        return (mapped(ids) ** 2).sum()

    if fw is JAX:
        step = jax.jit(jax.grad(gradient)).lower(table).compile()
        assert step.memory_analysis().temp_size_in_bytes < TABLE_BYTES / 4
    else:
        step = partial(TORCH.grad, gradient)
        assert max(allocations(lambda: step(table))) == TABLE_BYTES
    fw.assert_close(step(table), expected_gradient(name, *batch), 1e-4, 1e-4)


def test_each_outer_element_gets_its_own_gradient(fw):
    table, ids = table_and_ids(fw, 2, 9)

    def gradient(ids):
        def loss(table):
            return (fw.vmap(lambda own: lookup(fw, "sum")(table, own))(ids) ** 2).sum()

        return (jax.grad if fw is JAX else torch.func.grad)(loss)(table)

    fw.assert_close(fw.vmap(gradient)(ids), [fw.numpy(gradient(own)) for own in ids], 1e-5, 1e-5)


def test_an_empty_batch_gives_a_gradient_of_zero():
    def total(table):
        ids = jnp.zeros((0, 2), jnp.int32)
        return jax.vmap(lambda own: JAX.ops.index_select(table, 0, own))(ids).sum()

    JAX.assert_equal(jax.grad(total)(jnp.ones(3)), [0, 0, 0])


@every_lookup
@pytest.mark.parametrize("batch", [(6,), (6, 3)], ids=["scan", "scan of vmap"])
def test_a_scan_adds_to_one_gradient(name, batch):
    table, ids = table_and_ids(JAX, *batch)

    def loss(table):
        step = partial(lookup(JAX, name), table)
        return (jax.lax.map(jax.vmap(step) if batch[1:] else step, ids) ** 2).sum()

    compiled = jax.jit(jax.grad(loss)).lower(table).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < TABLE_BYTES / 4
    JAX.assert_close(compiled(table), expected_gradient(name, *batch), 1e-4, 1e-4)


@pytest.mark.parametrize("name", ["index_select", "sum"])
def test_a_gradient_alone_still_finds_a_bad_index(name):
    table, ids = table_and_ids(JAX)
    gradient = jax.jit(jax.grad(lambda table, ids: lookup(JAX, name)(table, ids).sum()))
    message = rf"\[5\] = {TABLE_ROWS} is outside \[0, {TABLE_ROWS}\)"
    JAX.assert_bad_data(message, lambda: gradient(table, ids.at[5].set(TABLE_ROWS)))


@pytest.mark.parametrize(
    ("kind", "bad", "message"),
    [
        ("index", 3, r"index\[2\] = 3 is outside \[0, 3\)"),
        ("offsets", 0, r"offsets\[2\] = 0 is less"),
    ],
)
def test_a_joined_batch_names_the_element_with_bad_data(fw, kind, bad, message):
    indices = np.tile(np.array([0, 1, 1, 2], np.int32), (50, 1))
    indices[[31, 40], 2] = bad
    x = fw.array([1.0, 2.0, 3.0, 4.0])
    calls = {
        "index": lambda own: fw.ops.scatter(x, own, 0, 3),
        "offsets": lambda own: fw.ops.segment_sum(x, offsets=own),
    }
    fw.assert_bad_data(
        message + ".*batch element 31", lambda: fw.vmap(calls[kind])(fw.array(indices))
    )


def test_a_fill_of_nan_compiles_once(caplog):
    def call():
        return JAX.ops.segment_max(jnp.ones(2), offsets=OFFSETS[:2] * 0, fill_value=float("nan"))

    with jax.log_compiles():
        call()
        caplog.clear()
        assert math.isnan(np.asarray(call())[0])
    assert not [record for record in caplog.records if "Compiling" in record.message]


def _programs_as_large_as(table, call, monkeypatch):
    """Of those that an eager call compiles, the ones that hold another array of that size."""
    compiled, compile_ = [], compiler.compile_or_get_cached
    monkeypatch.setattr(
        compiler,
        "compile_or_get_cached",
        lambda *args, **options: compiled.append(compile_(*args, **options)) or compiled[-1],
    )
    jax.clear_caches()
    call()
    sizes = [program.get_compiled_memory_stats() for program in compiled]
    assert sizes
    return [x for x in sizes if x.output_size_in_bytes + x.temp_size_in_bytes >= table.nbytes]


@every_lookup
def test_eager_jax_does_not_copy_a_table_to_reshape_it(name, monkeypatch):
    table, ids = table_and_ids(JAX)
    heads = table.reshape(TABLE_ROWS, 1, WIDTH)
    call = partial(lookup(JAX, name), heads, ids)
    assert _programs_as_large_as(table, call, monkeypatch) == []
    JAX.assert_equal(call().ravel(), lookup(JAX, name)(table, ids).ravel())
    assert _programs_as_large_as(table, lambda: heads.reshape(table.shape), monkeypatch)


@every_lookup
def test_jax_reads_a_table_that_is_mapped_along_its_second_axis(name, monkeypatch):
    table, ids = table_and_ids(JAX)
    tables = table.reshape(TABLE_ROWS, 4, -1)
    mapped = jax.vmap(lookup(JAX, name), (1, None))
    expected = [lookup(JAX, name)(tables[:, i], ids) for i in range(4)]
    for run in (mapped, jax.jit(mapped)):
        assert _programs_as_large_as(table, partial(run, tables, ids), monkeypatch) == []
        JAX.assert_equal(run(tables, ids), np.stack(expected))


@pytest.mark.parametrize("row", [(), (2, 2)])
def test_jax_reads_mapped_tables_of_any_rank(row):
    table, ids = table_and_ids(JAX)
    tables = table.reshape(TABLE_ROWS, -1, *row)
    step = jax.jit(jax.vmap(lookup(JAX, "index_select"), (1, None))).lower(tables, ids).compile()
    assert step.memory_analysis().temp_size_in_bytes < TABLE_BYTES / 4
    JAX.assert_equal(step(tables, ids), tables[ids].swapaxes(0, 1))


def test_jax_reads_swapped_weights_where_they_lie():
    rng = np.random.default_rng(0)
    x, weights = rng.random((8, 200), np.float32), rng.random((3, 100, 200), np.float32)
    step = jax.jit(lambda x, w: JAX.ops.jagged_matmul(x, OFFSETS, w.mT)).lower(x, weights).compile()
    assert step.memory_analysis().temp_size_in_bytes < weights.nbytes / 4
    JAX.assert_equal(step(x, weights), JAX.ops.jagged_matmul(x, OFFSETS, weights, transposed=True))
