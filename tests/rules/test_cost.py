"""A call's cost follows the rows that it touches. These tests count bytes, and compare values."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax._src import compiler
from support.cost_checks import (
    allocations,
    assert_a_batch_equals_a_loop,
    assert_views_give_the_same_bits,
    call_on,
    is_indexed,
    with_few_rows_used,
    with_gaps,
)
from support.examples_of_ops import (
    EXAMPLES,
    assert_close,
    every_example,
    has_all_modes,
    one_example_each,
)
from support.frontends import JAX, TORCH
from support.torch_calls import Recorder, train

from ops_torch._backend import TORCH as TORCH_BACKEND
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
        return sum(
            (lookup(TORCH, name)(table, element_ids) ** 2).sum()
            for element_ids in ids.flatten(0, -2)
        )

    return TORCH.grad(loss, table).numpy()


@every_example()
@pytest.mark.parametrize("width", [1, 3, 20])
def test_views_give_the_same_bits(example, width):
    assert_views_give_the_same_bits(example, "cpu", trailing=(width,), lengths="giant", giant=600)


@every_example()
def test_views_are_not_copied(example):
    function, arrays = call_on("cpu", example.case(trailing=(4,)))
    views = [with_gaps(x) for x in arrays]
    if example.op.name == "gated_experts":
        # The choices and gates, of two for each token, are flattened, as the rules say.
        views = [x if x.shape[1:] == (2,) else view for x, view in zip(arrays, views)]
    function(*arrays)  # The first call may make constants.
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


@pytest.mark.parametrize(
    "name", ["segment_softmax", "segment_cumsum", "segment_argsort", "segment_rank"]
)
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
            return (
                fw.vmap(lambda element_ids: lookup(fw, "sum")(table, element_ids))(ids) ** 2
            ).sum()

        return (jax.grad if fw is JAX else torch.func.grad)(loss)(table)

    fw.assert_close(
        fw.vmap(gradient)(ids), [fw.numpy(gradient(element_ids)) for element_ids in ids], 1e-5, 1e-5
    )


def test_an_empty_batch_gives_a_gradient_of_zero():
    def total(table):
        ids = jnp.zeros((0, 2), jnp.int32)
        return jax.vmap(lambda element_ids: JAX.ops.index_select(table, 0, element_ids))(ids).sum()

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
        "index": lambda element_ids: fw.ops.scatter(x, element_ids, 0, 3),
        "offsets": lambda element_offsets: fw.ops.segment_sum(x, offsets=element_offsets),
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


@pytest.mark.parametrize("name", ["rank", "argsort", "softmax", "log_softmax", "cumsum"])
def test_empty_segments_between_offsets_take_no_memory(name):
    ids, x = torch.tensor([7, 7, 7, 90_000, 90_000]), torch.tensor([9.0, 3, 1, 2, 5, 4, 8])
    offsets, op = (
        torch.searchsorted(ids, torch.arange(100_001)) + 1,
        TORCH.function(f"segment_{name}"),
    )
    torch.testing.assert_close(op(x, offsets=offsets), op(x, offsets=torch.tensor([1, 4, 6])))
    assert max(allocations(lambda: op(x, offsets=offsets))) < offsets.nbytes / 10
    offsets[50_000] = 0
    with pytest.raises(ValueError, match=rf"segment_{name}: offsets\[50000\] = 0 is less"):
        op(x, offsets=offsets)


def test_ranks_in_a_symbolic_number_of_segments_take_no_memory():
    x, ids = torch.tensor([3.0, 1.0, 2.0, 0.0]), torch.tensor([2**37, 5, 2**37, -1])
    rank = torch.compile(TORCH.ops.segment_rank, backend="aot_eager", fullgraph=True, dynamic=True)
    assert rank(x, ids, 2**38).tolist() == [1, 0, 0, -1]


def _attend(ops, cache, at):
    return ops.jagged_attention(cache[:3] + 0, cache, cache, at[:2], kv_offsets=at[2:])


# Each reads a few rows of `cache [V, 4, 16]`.
READERS = {
    **LOOKUPS,
    "weights by head": lambda ops, cache, ids, at: ops.gather_reduce(
        cache, ids, offsets=at, weights=torch.arange(32.0).view(8, 4)
    ),
    "kept weights": lambda ops, cache, ids, at: ops.gather_reduce(
        cache, ops.prepare_edges(ids, ids % 3, len(cache), 3, weights=torch.arange(8.0))
    ),
    "select": lambda ops, cache, ids, at: ops.jagged_select(cache, at, at[:1] + 2)[0],
    "slice": lambda ops, cache, ids, at: ops.jagged_slice(cache, at, 1, 2)[0],
    "gather_coo": lambda ops, cache, ids, at: ops.compat.torch_scatter.gather_coo(cache, ids),
    "attention": lambda ops, cache, ids, at: _attend(ops, cache, at),
}


@pytest.mark.parametrize("order", [(0, 2, 1), (1, 0, 2), (1, 2, 0), None], ids=str)
@pytest.mark.parametrize("name", READERS)
def test_a_cache_of_any_strides_is_read_where_it_lies(name, order):
    """`order` is that of the axes in memory. Without one, every other column is left out."""
    rng, at = np.random.default_rng(0), TORCH.array(OFFSETS)
    cache, ids = TORCH.array(rng.random((2000, 4, 16), np.float32)), torch.arange(8) * 211
    if order:
        view = cache.permute(order).contiguous().permute(np.argsort(order).tolist())
    else:
        view = cache.repeat_interleave(2, -1)[..., ::2]

    def read(cache):
        return READERS[name](TORCH.ops, cache, ids, at)

    assert max(allocations(lambda: read(view))) < cache.nbytes / 10
    torch.testing.assert_close(*[train(read, [x]) for x in (view, cache)])
    assert read(view).is_contiguous()


def test_a_bad_index_into_a_strided_cache_is_named():
    with pytest.raises(ValueError, match=r"indices\[1\] = 50 is outside \[0, 50\)$"):
        offsets = torch.tensor([0, 2])
        TORCH.ops.gather_reduce(torch.ones(50, 3, 2).mT, torch.tensor([0, 50]), offsets=offsets)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_strided_keys_give_the_same_bits(queries, dtype):
    cache = TORCH.array(np.random.default_rng(0).random((300, 20, 2), np.float32)).to(dtype).mT
    q, bounds = cache[:queries].contiguous(), torch.tensor([[0, queries], [7, 290]])
    outs = [
        TORCH.ops.jagged_attention(q, k, k, bounds[0], kv_offsets=bounds[1])
        for k in (cache, cache.contiguous())
    ]
    assert torch.equal(*outs)


@pytest.mark.parametrize("name", [*LOOKUPS, "attention"])
def test_jax_reads_a_transposed_table_where_it_lies(name):
    table, ids = table_and_ids(JAX)
    stored = table.reshape(-1, 2, 8).T if name == "attention" else table.T

    def read(stored):
        if name == "attention":
            q, at = jnp.ones((3, 2, 8)), JAX.array(OFFSETS)
            return JAX.ops.jagged_attention(q, stored.T, stored.T, at[:2], kv_offsets=at[2:])
        return lookup(JAX, name)(stored.T, ids)

    step = jax.jit(read).lower(stored).compile()
    assert step.memory_analysis().temp_size_in_bytes < TABLE_BYTES / 4
    JAX.assert_equal(step(stored), read(stored))


def _tables_of_many_widths():
    rng, widths = np.random.default_rng(0), range(2, 66, 2)
    tables = [TORCH.array(rng.random((20, width), np.float32)) for width in widths]
    ids, weights = TORCH.array(rng.integers(-1, 20, 32 * 12)), rng.random(32 * 12, np.float32)
    return tables, ids, torch.arange(0, len(ids) + 1, 3), TORCH.array(weights)


def test_tables_of_many_widths_share_their_passes_over_the_ids():
    tables, ids, offsets, weights = _tables_of_many_widths()

    def together(weights, *tables):
        return TORCH.ops.embedding.lookup(tables, ids, offsets, weights=weights)

    def apart(weights, *tables):
        by_table = zip(tables, ids.chunk(32), weights.chunk(32))
        bag = partial(TORCH.ops.gather_reduce, offsets=offsets[:5])
        return torch.cat([bag(table, ids, weights=w) for table, ids, w in by_table], 1)

    with Recorder() as recorder:
        found = train(together, [weights, *tables])
    assert len(recorder.calls["gather_reduce_v2"]) == 3
    torch.testing.assert_close(found, train(apart, [weights, *tables]))


def test_a_table_that_no_feature_reads_leaves_the_others_their_gradients():
    ids, offsets = torch.tensor([1, 1, 0]), torch.tensor([0, 3])
    tables = [torch.ones(2, 1, requires_grad=True) for _ in range(2)]
    rows = TORCH.ops.embedding.lookup(tables, ids, offsets, features=[1], reduce="none")
    rows.backward(torch.tensor([[1.0], [10.0], [100.0]]))
    assert [x.grad.tolist() for x in tables] == [[[0], [0]], [[100], [11]]]


@pytest.mark.parametrize("name", ["gather_relu_sum", "gather_relu_dot"])
def test_a_deep_projection_is_one_matrix_product(fw, name):
    rng = np.random.default_rng(0)
    a, rows, projection = (
        rng.normal(size=s).astype(np.float32) for s in [(3, 5), (5, 40), (40, 5)]
    )
    ends = np.array([[0, 1, -1, 2, 1], [1, 1, 0, -1, 0]], np.int32)
    edges, is_live = fw.ops.prepare_edges(*map(fw.array, ends), 3, 2), (ends >= 0).all(0)[:, None]
    vector = [None, fw.array(a[0])] if name == "gather_relu_dot" else []
    op = partial(fw.function(name), fw.array(a), edges, *vector)
    padded, cleared = (fw.array(np.where(is_live, rows, np.float32(x))) for x in (np.nan, 0))
    projection = fw.array(projection)

    def outcome(f, rows):
        by_rows = fw.grad(lambda x: f(x, projection), rows)
        return [f(rows, projection), by_rows, fw.grad(partial(f, rows), projection)]

    with Recorder() as recorder:
        found = outcome(lambda x, p: op(edge_rows=x, projection=p), padded)
    assert fw is JAX or len(recorder.calls["jagged_matmul_v1"]) == 4
    assert_close(fw, found, outcome(lambda x, p: op(edge_rows=x @ p), cleared))


@pytest.mark.parametrize(
    "mode",
    [lambda: torch.device("cpu"), Recorder, torch.profiler.profile, torch.inference_mode],
    ids=["function mode", "dispatch mode", "profiler", "inference"],
)
def test_constants_are_made_once_under_any_mode(mode):
    """Making them copies from the host, which the capture of a CUDA graph refuses."""
    builds = []

    def build():
        builds.append(None)
        return [([1, 2], (2,))]

    def scaled(x):
        return (x * TORCH_BACKEND.constants(build, (), x)[0]).sum()

    with mode():
        assert torch.vmap(scaled)(torch.ones(1, 2)).tolist() == [3]
        assert torch.func.grad(scaled)(torch.ones(2)).tolist() == [1, 2]
    assert TORCH.grad(scaled, torch.ones(2)).tolist() == [1, 2] and len(builds) == 1


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int32", "int64"])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_long_cumsum_of_numbers_is_the_same_however_they_lie(dtype, exclusive, reverse):
    numbers = np.random.default_rng(0).integers(-99, 99, 1555)
    x, ids = TORCH.array(numbers, dtype), torch.arange(2 * len(numbers)) % 2
    cumsum = partial(TORCH.ops.segment_cumsum, exclusive=exclusive, reverse=reverse)
    step, offsets = -1 if reverse else 1, torch.tensor([0, len(x)])
    expected = numbers[::step].cumsum()[::step] - exclusive * numbers
    assert torch.equal(cumsum(x, offsets=offsets), TORCH.array(expected.copy(), dtype))
    pairs = (x / 7 if x.is_floating_point() else x).repeat_interleave(2)
    packed = cumsum(pairs[::2].contiguous(), offsets=offsets)
    assert torch.equal(cumsum(pairs[::2], offsets=offsets), packed)
    torch.testing.assert_close(cumsum(pairs, ids, 2)[::2], packed)
