"""Tests of the kernels in kernels.cc. They replace the CPU's library, so they run in a process of
their own, which test_declarations.py starts."""

import os

import jax
import jax.numpy as jnp
import pytest
import torch
from interface.declarations import V1, V2

from ops_core._grouping import Grouping
from xla_ffi import _bindings, _loader

assert _loader.current_isa()
_bindings.load_cpu(os.environ["TRIAL_LIBRARY"])

# The front ends define every kernel that has been declared when they are first imported.
from ops_jax._backend import JAX  # noqa: E402
from ops_torch._backend import TORCH  # noqa: E402

BACKENDS = {"jax": JAX, "torch": TORCH}
ROWS, IDS = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], [2, 0, 2]
ONCE = [[3, 4], [0, 0], [6, 8]]


def add(xp, kernel, table, rows, ids, prepared=(), **more):
    ids = Grouping(ids, "strict", "add_rows: ids", prepared)
    return xp.bind(kernel, table=table, rows=rows, ids=ids, **more)


def test_two_versions_live_side_by_side(fw):
    def run(kernel, **more):
        table, rows, ids = fw.array([[0.0] * 2] * 3), fw.array(ROWS), fw.array(IDS)
        return add(BACKENDS[fw.name], kernel, table, rows, ids, **more)

    fw.assert_equal(run(V1)[0], ONCE)
    fw.assert_equal(run(V2)[0] / 10, ONCE)
    weighted = run(V2, scale=0.5, weights=fw.array([[2.0], [2.0], [0.0]]))
    fw.assert_equal(weighted[0], [[3, 4], [0, 0], [1, 2]])


def test_prepared_arrays_travel_with_their_grouping(fw):
    def step(table, rows, ids, extra):
        prepared, weights = (extra[:3], extra, extra[2:]), rows[:, :1] * 0
        return add(BACKENDS[fw.name], V2, table, rows, ids, prepared, weights=weights)

    arrays = fw.array([[0.0] * 2] * 3), fw.array(ROWS), fw.array(IDS)
    arrays += (fw.array([1, 10, 100, 1000]),)
    for run in (step, fw.compile(step)):
        table, total = run(*arrays)
        assert total.tolist() == [2322] and not table.any()


def test_the_schema_has_names_and_defaults():
    assert str(torch.ops.jagged_ops.add_rows.v2._schema) == (
        "jagged_ops::add_rows.v2(Tensor(a0!) table, Tensor rows, Tensor[] ids, Tensor? weights, "
        "str ids_kind, str ids_name, Scalar scale=10, int[] summed=[], "
        'str not_finite="") -> Tensor'
    )


@pytest.mark.parametrize("kernel", [V1, V2], ids=str)
def test_jax_updates_a_donated_buffer_and_spares_any_other(kernel):
    def steps(table):
        def step(table, _):
            return add(JAX, kernel, table, jnp.array(ROWS), jnp.array(IDS))[0], None

        return jax.lax.scan(step, table, length=2)[0]

    table, factor = jnp.zeros((100_000, 2)), 2 if kernel is V1 else 20
    assert (jax.jit(steps)(table)[:3] / factor).tolist() == ONCE
    assert not table.any()

    compiled = jax.jit(steps, donate_argnums=0).lower(table).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == table.nbytes > 100 * memory.temp_size_in_bytes
    assert not [line for line in compiled.as_text().splitlines() if "[100000,2]{1,0} copy(" in line]
    address = table.unsafe_buffer_pointer()
    updated = compiled(table)
    assert updated.unsafe_buffer_pointer() == address
    assert (updated[:3] / factor).tolist() == ONCE


@pytest.mark.parametrize("kernel", [V1, V2], ids=str)
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "inductor"])
def test_torch_updates_the_tensor_itself(kernel, compiles):
    def step(table, rows, ids):
        before = table[2].clone()
        add(TORCH, kernel, table, rows, ids)
        return table[2] - before

    run = torch.compile(step, fullgraph=True) if compiles else step
    table, factor = torch.zeros(100_000, 2), 1 if kernel is V1 else 10
    arrays = table, torch.tensor(ROWS), torch.tensor(IDS)
    run(*arrays)
    version = table._version
    with torch.profiler.profile(profile_memory=True) as profile:
        change = run(*arrays)
    assert (change / factor).tolist() == ONCE[2]
    assert (table[:3] / (2 * factor)).tolist() == ONCE
    assert table._version > version
    assert max(event.cpu_memory_usage for event in profile.events()) < table.nbytes / 100


def test_torch_updates_a_view_or_refuses_it():
    whole, rows, ids = torch.zeros(3, 5), torch.tensor(ROWS), torch.tensor(IDS)
    add(TORCH, V1, whole[:, 1:3], rows, ids)
    assert whole.tolist() == [[0, *row, 0, 0] for row in ONCE]
    with pytest.raises(ValueError, match="expected to update"):
        add(TORCH, V1, whole[:, :3:2], rows, ids)


def test_a_batch_updates_its_own_tables_only(fw):
    def step(table, rows):
        return add(BACKENDS[fw.name], V2, table, rows, fw.array(IDS), scale=1)[0]

    tables, rows = fw.array([[[0.0] * 2] * 3] * 2), fw.array([ROWS, ROWS])
    fw.assert_equal(fw.vmap(step)(tables, rows), [ONCE, ONCE])
    with pytest.raises(ValueError, match="table is updated, so a batch cannot share it"):
        fw.vmap(step, (None, 0))(tables[0], rows)


def test_an_update_has_no_derivative(fw):
    def step(rows):
        return add(BACKENDS[fw.name], V1, fw.array(ROWS), rows, fw.array(IDS))[0]

    with pytest.raises(NotImplementedError, match="derivative"):
        fw.grad(step, fw.array(ROWS))
