"""States of sharded Flax tables that releases have stored go on training."""

import jax
import orbax.checkpoint as ocp
import pytest
from fixtures import flax_pickles, flax_sharded, run
from flax import nnx, serialization
from nn.test_stored_tables import assert_expected

RELEASES = {x.name: x for x in run.RELEASES}


def state_in(path):
    return serialization.msgpack_restore(path.read_bytes())


@pytest.mark.parametrize("release", [x for x in RELEASES if x not in ("0.1.0", "0.2.0")])
@pytest.mark.parametrize("name", ["sharded", "sharded-parameters"])
def test_a_state(release, name):
    module, optimizer = both = flax_sharded.started(name == "sharded")
    saved = state_in(RELEASES[release] / f"{name}.msgpack")
    target = module if optimizer is None else both
    like = nnx.to_pure_dict(nnx.state(target))
    placed = jax.tree.map(lambda x, y: jax.device_put(x, y.sharding) if y.ndim else x, saved, like)
    nnx.update(target, placed)
    assert_expected(RELEASES[release], flax_sharded.step(*both))


def test_a_state_of_0_2_0_by_the_changelogs_step(tmp_path):
    module, _ = flax_sharded.started()
    saved = state_in(flax_pickles.FOLDER / "sharded.msgpack")
    target = nnx.state(module, nnx.Not(nnx.PathContains("layout")))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", jax.tree.map(lambda x: {"value": x}, saved))
        checkpointer.wait_until_finished()
        nnx.update(module, checkpointer.restore(tmp_path / "saved", target))
    assert_expected(RELEASES["0.2.0"], flax_sharded.step(module, None))
