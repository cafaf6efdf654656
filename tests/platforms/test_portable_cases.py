"""The switch, and what the lowering for other platforms promises of accuracy, cost and bad data."""

import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support.frontends import JAX
from support.tie_checks import assert_ties_with_zero_as_torch

import ops_jax as ops
from ops_jax.compat import fbgemm
from ops_jax.platforms import portable_lowering
from parity._cli import main

array = JAX.array
LARGEST = 2**31 - 1


@pytest.fixture
def portable():
    with portable_lowering():
        yield


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_switch_holds_for_programs_that_were_compiled_before(wrap):
    select = wrap(lambda index: ops.index_select(array([1.0, 2.0]), 0, index))

    def assert_kernel_runs():
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"index\[1\] = 7"):
            select(array([1, 7])).block_until_ready()

    JAX.assert_equal(select(array([1, 0])), [2, 1])
    with portable_lowering():
        JAX.assert_equal(select(array([1, 7])), [2, 0])
        with portable_lowering(False):
            assert_kernel_runs()
        JAX.assert_equal(select(array([-1, 0])), [0, 1])
    assert_kernel_runs()


def test_ties_with_zero(portable):
    assert_ties_with_zero_as_torch(JAX, "max", 60, 9, 3)


def test_the_switch_takes_only_a_bool():
    with pytest.raises(TypeError, match=r"portable_lowering: .*enabled"):
        portable_lowering("off")


@pytest.mark.parametrize(("value", "output"), [("1", "[0.]"), ("yes", "expected 0 or 1")])
def test_the_environment_variable(value, output):
    code = "import numpy, ops_jax; print(ops_jax.index_select(numpy.ones(2), 0, numpy.array([7])))"
    environment = os.environ | {"JAGGED_OPS_PORTABLE": value}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert output in (run.stdout + run.stderr).decode()


def test_the_parity_option_runs_no_kernel(monkeypatch, capsys):
    from ops_core._primitives.jagged.plans import LENGTHS_TO_OFFSETS
    from ops_jax._portable import LOWERINGS

    command = ["--portable", "--op", "lengths_to_offsets", "--case", "plain", "--json", "-"]
    with monkeypatch.context() as patch:
        patch.setitem(
            LOWERINGS, LENGTHS_TO_OFFSETS, lambda lengths, **_: [jnp.pad(lengths, (1, 0))]
        )
        jax.clear_caches()
        assert main(command) == 1
    jax.clear_caches()
    failures = json.loads(capsys.readouterr().out)["failures"]
    assert {failure["check"] for failure in failures} == {"jax eager", "jax jit"}
    assert "--portable" in failures[0]["reproduce"]
    assert main(command) == 0


def test_one_export_uses_the_kernel_on_cpu_and_also_serves_tpu():
    target = "jagged_ops_segment_reduce_v1"
    export = jax.export.export(
        jax.jit(lambda x, offsets: ops.segment_sum(x, offsets=offsets)),
        platforms=["cpu", "tpu"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call(target)],
    )
    args = array([1.0, 2.0, 4.0]), array([0, 2, 3])
    exported = export(*args)
    assert target in exported.mlir_module()
    JAX.assert_equal(exported.call(*args), [3, 4])


VALUES = np.array([1, 2, 4, 8], np.float32)
BAD_DATA = {
    "offsets": (lambda: ops.segment_sum(VALUES, offsets=array([-5, 2, 1, 99])), [[3, 0, 12]]),
    "index": (lambda: ops.scatter(VALUES, array([0, -1, LARGEST, 1]), 0, 2), [[1, 8]]),
    "edge": (
        lambda: ops.gather_dot(VALUES[:, None], array([1, 4]), VALUES[:, None], array([2, 0])),
        [[8, 0]],
    ),
    "lengths": (lambda: ops.lengths_to_offsets(array([2, -1, 3])), [[0, 2, 2, 5]]),
    "overflow": (
        lambda: ops.lengths_to_offsets(array([1, LARGEST, LARGEST, 9])),
        [[0, 1, LARGEST, LARGEST, LARGEST]],
    ),
    "selection": (
        lambda: ops.jagged_select(VALUES, array([0, 1, 4]), array([5, 0, 1]), capacity=3),
        [[1, 2, 4], [0, 0, 1, 3]],
    ),
    "mask": (
        lambda: ops.jagged_mask(VALUES, array([0, 1, 4]), VALUES != 2, capacity=2),
        [[1, 4], [0, 1, 2]],
    ),
    "unique": (
        lambda: ops.jagged_unique(array([7, 5, 6]), array([0, 3]), capacity=2),
        [[5, 6], [0, 2], [-1, 0, 1]],
    ),
    "permutation": (lambda: ops.invert_permutation(array([2, 9, 0])), [[2, -1, 0]]),
    "block": (
        lambda: ops.permute_multi_embedding(
            [VALUES[None]],
            array([[0, 0, 3, 0, 2, -1], [0, 0, 1, 2, 1, -1]]),
            array([4]),
            array([3]),
            [3],
        ),
        [[[0, 0, 2]]],
    ),
}


@pytest.mark.parametrize("kind", BAD_DATA)
def test_bad_data_is_clamped(portable, kind):
    call, expected = BAD_DATA[kind]
    assert [y.tolist() for y in jax.tree.leaves(jax.jit(call)())] == expected


def test_an_int64_id_does_not_wrap_into_range(portable):
    with jax.enable_x64(True):
        ids = np.array([2**32, 1, -(2**32), 0])
        JAX.assert_equal(ops.segment_sum(VALUES, ids, 2), [8, 2])
        JAX.assert_equal(ops.index_select(VALUES, 0, ids), [0, 2, 0, 1])


@pytest.mark.parametrize("rows", [2**18, pytest.param(2**25, marks=pytest.mark.slow)])
def test_small_terms_are_not_lost_in_a_long_sum(portable, rows):
    data, offsets = jnp.ones(rows).at[0].set(2.0**25), array([0, rows])
    JAX.assert_close(ops.segment_sum(data, offsets=offsets), [2**25 + rows - 1])


def test_variance_does_not_cancel(portable):
    data = array([1e7, 1e7 + 1, 1e7 + 2, 1e7 + 3])
    JAX.assert_close(ops.segment_var(data, offsets=array([0, 4])), [1.25])


def test_subnormals_sort_by_value(portable):
    data = array([2e-45, 0.0, -2e-45, -0.0])
    JAX.assert_equal(ops.segment_argsort(data, offsets=array([0, 4])), [2, 1, 3, 0])


def test_infinity_stays_in_its_segment_of_attention(portable):
    q, v = jnp.zeros((4, 1, 1)), array([1.0, 3.0, np.inf, 5.0]).reshape(4, 1, 1)
    result = ops.jagged_attention(q, q, v, array([0, 2, 4]))
    JAX.assert_equal(result.ravel(), [2, 2, np.inf, np.inf])


def test_bucketizing_needs_no_64_bit_products():
    def bucketize():
        return fbgemm.block_bucketize_sparse_features(
            lengths=array([3, 3]),
            indices=array([5, LARGEST, -7, 999_999, 300_000, 700_000]),
            bucketize_pos=False,
            sequence=True,
            block_sizes=array([2**30, 0]),
            my_size=2,
            total_num_blocks=array([8, 1_000_000]),
            block_bucketize_pos=[array([0, 10, 2**30]), array([0, 1_000_000, 1_999_999])],
        )

    expected = jax.tree.map(np.ndarray.tolist, jax.device_get(bucketize()))
    with portable_lowering():
        assert jax.tree.map(np.ndarray.tolist, jax.device_get(jax.jit(bucketize)())) == expected


@pytest.mark.parametrize("op", ["jagged_matmul", "jagged_attention"])
def test_memory_is_linear(portable, op):
    rows, segments, width = 2**16, 2**10, 16
    x = jax.ShapeDtypeStruct((rows, width), np.float32)
    offsets = jax.ShapeDtypeStruct((segments + 1,), np.int32)

    def loss(x, offsets):
        if op == "jagged_attention":
            return ops.jagged_attention(*[x[:, None]] * 3, offsets).sum()
        weights = x[: segments * width].reshape(segments, width, width)
        return ops.jagged_matmul(x, offsets, weights).sum()

    memory = jax.jit(jax.grad(loss)).lower(x, offsets).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20 * x.size * x.dtype.itemsize


@pytest.mark.parametrize("way", ["shard_map", "automatic", "explicit"])
def test_sharded_batch(way):
    kind = AxisType.Explicit if way == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices()[:2])
    offsets = array([[0, 1, 4], [1, 1, 3]])

    def loss(data, offsets):
        return jax.vmap(
            lambda element_offsets: ops.segment_logsumexp(data, offsets=element_offsets)
        )(offsets)

    def gradient(function, offsets):
        return jax.jit(
            jax.grad(lambda x, element_offsets: jnp.exp(function(x, element_offsets)).sum())
        )(VALUES, offsets)

    if way == "shard_map":
        loss = jax.shard_map(loss, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    with portable_lowering(), jax.set_mesh(mesh):
        actual = gradient(loss, jax.device_put(offsets, NamedSharding(mesh, P("x"))))
    JAX.assert_close(actual, np.exp(VALUES) * [1, 2, 2, 1], rtol=1e-5)
