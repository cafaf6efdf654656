"""`ops_jax.nn`, against dense autodiff and optax; and its sharded tables, against one device."""

from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType
from support.embedding_batches import batch_of
from support.examples_of_ops import assert_close, assert_same
from support.frontends import JAX

from ops_jax import embedding, nn

SHAPES = {"users": (21, 3), "items": (30, 5), "tags": (2, 5)}
FEATURES = {"seen": "items", "user": "users", "tag": "tags", "bought": "items"}
OPTIONS = {"features": [1, 0, 2, 1], "reduce": ["mean", "sum", "sum", "sum"]}


def batch(seed):
    """Of one capacity, with weights."""
    ids, offsets = batch_of([30, 21, 2, 30], 3, seed)
    weights = np.random.default_rng(seed).random(60, np.float32)
    return np.pad(ids, (0, 60 - len(ids)), constant_values=99), offsets, weights


def tables_with(optimizer, kind=nn.EmbeddingTables, shapes=SHAPES, **options):
    options = {"features": FEATURES, "reduce": {"seen": "mean"}} | options
    return kind(shapes, optimizer, rngs=nnx.Rngs(0), **options)


class Model(nnx.Module):
    def __init__(self, tables):
        self.tables, self.top = tables, nnx.Linear(18, 1, rngs=nnx.Rngs(1))
        self.gain = nnx.Param(jnp.ones(()))


def loss(model, first, second, look_up=None):
    one, other = ((look_up or model.tables)(*x[:2], model.gain * x[2]) for x in (first, second))
    return jnp.square(model.top(one * jnp.cos(other))).sum()


@nnx.jit(donate_argnums=(0, 1))
def step(model, dense, *batches):
    value, gradients = nn.value_and_grad(loss)(model, *batches)
    dense.update(model, gradients)
    return value


@contextmanager
def deferred_error(words):
    yield
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        JAX.ops.check_errors()


def started(tables):
    model = Model(tables)
    return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)


def arrays_of(module):
    return jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(module)))


def test_two_lookups_train_as_dense_sgd_does():
    model, dense = started(tables_with(embedding.SGD(9), schedule=lambda n: 0.5 ** (1 + n)))
    other, other_dense = nnx.clone((model, dense))
    tables = [jnp.array(model.tables.tables[name][...]) for name in SHAPES]
    other, other_dense = jax.tree.map(jnp.array, (other, other_dense))

    def plain_loss(model, tables, *batches):
        def look_up(ids, offsets, weights):
            return embedding.lookup(tables, ids, offsets, weights=weights, **OPTIONS)

        return loss(model, *batches, look_up)

    plain = nnx.jit(nnx.value_and_grad(plain_loss, argnums=(0, 1)))
    for seed in range(3):
        value, (gradients, by_table) = plain(other, tables, batch(seed), batch(9))
        other_dense.update(other, gradients)
        tables = [x - 0.5 ** (1 + seed) * g for x, g in zip(tables, by_table)]
        assert_close(JAX, step(model, dense, batch(seed), batch(9)), value)
    assert_close(JAX, [model.tables.tables[name][...] for name in SHAPES], tables)
    assert_close(
        JAX, [model.gain[...], arrays_of(model.top)], [other.gain[...], arrays_of(other.top)]
    )


@pytest.mark.parametrize("is_linear", [False, True])
def test_a_donated_step_copies_no_table(is_linear):
    """Even where a cotangent does not depend on the lookup that it is for."""
    shapes = {name: (100_000, width) for name, (_, width) in SHAPES.items()}
    model = Model(tables_with(embedding.Adam(0.1), shapes=shapes))
    f = (lambda model, x, _: model.tables(*x[:2], model.gain * x[2]).sum()) if is_linear else loss
    run = nnx.jit(nn.value_and_grad(f), donate_argnums=0)
    compiled = run.lower(model, batch(0), batch(1)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000
    assert not [x for x in compiled.as_text().splitlines() if "[100000" in x and " copy(" in x]


def test_flaxs_grad_is_refused_unless_the_tables_are_frozen():
    model = Model(tables_with(embedding.SGD(1)))
    before = arrays_of(model.tables)
    traced_before = nnx.jit(loss)
    traced_before(model, batch(0), batch(1))
    for f in (nnx.jit(nnx.grad(loss)), nnx.grad(traced_before)):
        with pytest.raises(ValueError, match="Flax's own grad would not train"):
            f(model, batch(0), batch(1))
    model.tables.frozen = True
    expected = nnx.jit(nnx.grad(loss))(model, batch(0), batch(1))
    with_aux = nn.value_and_grad(lambda *x: (loss(*x), 7), has_aux=True)
    (_, aux), gradients = nnx.jit(with_aux)(model, batch(0), batch(1))
    assert aux == 7
    assert_close(JAX, nnx.to_pure_dict(gradients), nnx.to_pure_dict(expected))
    assert_same(JAX, arrays_of(model.tables), before)


def test_tables_that_it_could_not_update_are_an_error():
    model, outside = Model(tables_with(embedding.SGD(1))), tables_with(embedding.SGD(1))
    with pytest.raises(ValueError, match="to be part of the first argument"):
        nn.value_and_grad(lambda _: outside(*batch(0)).sum())(model)


def tied(model, first, second):
    return loss(model, first, second) + jnp.sin(model.tables.tables["items"][...]).sum()


def by_vmap(model, *batches):
    both = [np.stack(x) for x in zip(*batches)]
    return nnx.vmap(lambda model, x: loss(model, x, x), in_axes=(None, 0))(model, both).sum()


@pytest.mark.parametrize("f", [loss, tied, by_vmap, nnx.remat(loss), nnx.jit(loss)])
def test_tables_with_an_optimizer_take_one_step_by_the_sum_of_all_uses(f):
    model, plain = Model(tables_with(embedding.Adagrad(0.5, eps=0.1))), Model(tables_with(None))
    f(model, batch(0), batch(1))  # A trace from outside must not be taken for one inside.
    gradients = nnx.jit(nnx.grad(lambda x: f(x, batch(0), batch(1))))(plain)["tables"]["tables"]
    nnx.jit(nn.value_and_grad(lambda x: f(x, batch(0), batch(1))))(model)
    for name, x in plain.tables.tables.items():
        g = gradients[name][...]
        assert_close(JAX, model.tables.tables[name][...], x[...] - 0.5 * g / (abs(g) + 0.1))
    assert model.tables.step[...] == 1


def test_an_unused_lookup_or_a_nan_takes_no_step():
    model = Model(tables_with(embedding.Adam(0.1, weight_decay=0.1)))
    before = arrays_of(model.tables)
    for f in (
        lambda x: (x.tables(*batch(0)), x.gain * 2)[1],
        lambda x: x.tables(*batch(0)).sum() * np.nan,
    ):
        nnx.jit(nn.value_and_grad(f))(model)
        assert_same(JAX, arrays_of(model.tables), before)


@pytest.mark.filterwarnings("ignore:Python iterable type")  # Flax flattens every argument.
def test_the_loss_runs_once_and_keeps_its_changes_to_the_model():
    def f(model, batches):
        pooled = model.norm(model.tables(*next(batches)))
        return model.top(pooled).sum() if pooled[0, 0] != 7 else 0.0

    models = [Model(tables_with(None)) for _ in range(2)]
    results = []
    for model, differentiate in zip(models, (nn.value_and_grad, nnx.value_and_grad)):
        model.norm = nnx.BatchNorm(18, rngs=nnx.Rngs(0))
        value, gradients = differentiate(f)(model, iter([batch(0)]))
        results.append([value, nnx.to_pure_dict(gradients), arrays_of(model)])
    assert_close(JAX, *results)
    assert models[0].norm.mean[...].any()


class Embeds(nnx.Module):
    """The same tables in Flax's own layer."""

    def __init__(self, tables):
        self.tables = nnx.Dict({x: nnx.Embed(*SHAPES[x], rngs=nnx.Rngs(0)) for x in SHAPES})
        for name in SHAPES:
            self.tables[name].embedding[...] = jnp.array(tables.tables[name][...])

    def __call__(self, ids, offsets, weights):
        bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), side="right") - 1
        parts = []
        for number, (feature, name) in enumerate(FEATURES.items()):
            members = (bags == 3 * number + jnp.arange(3)[:, None]) & (ids >= 0)
            sums = (members * weights) @ self.tables[name](ids.clip(0, SHAPES[name][0] - 1))
            parts.append(sums / members.sum(1)[:, None].clip(1) if feature == "seen" else sums)
        return jnp.concatenate(parts, 1)


@nnx.jit
def flax_step(model, optimizer, *batches):
    optimizer.update(model, nnx.grad(loss)(model, *batches))


def test_flaxs_grad_and_any_optax_chain_train_the_default_tables():
    chain = optax.MultiSteps(
        optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1, eps=1e-3)), 2
    )
    models = Model(tables_with(None)), Model(Embeds(tables_with(None)))
    for model in models:
        optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)
        for seed in range(4):
            flax_step(model, optimizer, batch(seed), batch(9))
    assert_close(JAX, *(jax.tree.leaves(arrays_of(x)) for x in models))
    assert (models[0].tables.tables["tags"][...] != tables_with(None).tables["tags"][...]).all()


@nnx.jit(donate_argnums=(0, 1))
def sparse_step(model, optimizer, *batches):
    _, gradients = nn.value_and_grad(loss, sparse=True)(model, *batches)
    optimizer.update(model, gradients.clip_by_global_norm(0.1), skip=~gradients.is_finite())


def with_sparse_optimizer(tables):
    model, dense = Model(tables), optax.adagrad(0.1, 0.0, eps=0.0)
    return model, nn.Optimizer(model, embedding.Adagrad(0.1, eps=1e-30), dense)


def test_the_sparse_way_trains_as_flax_and_optax_do():
    ours, model = with_sparse_optimizer(tables_with(None)), Model(tables_with(None))
    chain = optax.chain(optax.clip_by_global_norm(0.1), optax.adagrad(0.1, 0.0, eps=0.0))
    optimizer = nnx.Optimizer(model, chain, wrt=nnx.Param)
    for seed in range(3):
        sparse_step(*ours, batch(seed), batch(9))
        flax_step(model, optimizer, batch(seed), batch(9))
    assert_close(JAX, arrays_of(ours[0]), arrays_of(model))


def test_the_sparse_way_resumes_from_orbax(tmp_path):
    run, resumed = (with_sparse_optimizer(tables_with(None)) for _ in range(2))
    sparse_step(*run, batch(0), batch(1))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(run))
        checkpointer.wait_until_finished()
        nnx.update(resumed, checkpointer.restore(tmp_path / "saved", nnx.state(resumed)))
    for each in (run, resumed):
        sparse_step(*each, batch(2), batch(3))
    assert_same(JAX, arrays_of(resumed), arrays_of(run))


def test_a_resumed_run_gives_the_same_bits(tmp_path):
    def start():
        return started(tables_with(embedding.Adam(0.1), dtype={"items": jnp.bfloat16}))

    (model, dense), (resumed, its_dense) = start(), start()
    step(model, dense, batch(0), batch(1))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(model))
        checkpointer.wait_until_finished()
        nnx.update(resumed, checkpointer.restore(tmp_path / "saved", nnx.state(resumed)))
    for own in ((model, dense), (resumed, its_dense)):
        step(*own, batch(2), batch(3))
    assert_same(JAX, arrays_of(resumed), arrays_of(model))


def sharded(optimizer, count, placement, kind=AxisType.Explicit, **options):
    mesh = jax.make_mesh((count,), ("x",), (kind,), devices=jax.devices()[:count])
    options |= {"mesh": mesh, "axis": "x", "placement": placement}
    return tables_with(optimizer, nn.ShardedEmbeddingTables, **options)


def stacked(seeds):
    return [np.stack(x) for x in zip(*map(batch, seeds))]


def joined(ids, offsets, weights):
    """The devices' batches as one."""
    bags = [(d, bag) for f in range(4) for d in range(len(ids)) for bag in range(3 * f, 3 * f + 3)]
    parts = [[x[d, offsets[d, b] : offsets[d, b + 1]] for d, b in bags] for x in (ids, weights)]
    return np.concatenate(parts[0]), np.cumsum([0, *map(len, parts[0])]), np.concatenate(parts[1])


@nnx.jit(donate_argnums=0)
def plain_step(tables, batch):
    return nn.value_and_grad(lambda tables: jnp.sin(tables(*batch)).sum())(tables)[0]


def assert_holds(tables, expected):
    saved = jax.tree.map(np.array, tables.checkpoint())
    del saved["rows"]
    expected = {key: value for key, value in expected.items() if key in saved}
    assert_close(
        JAX, jax.tree.map(lambda x, y: x[: len(y)] if x.ndim else x, saved, expected), expected
    )


MIXED = {"users": "tables", "items": "rows", "tags": 2}


@pytest.mark.parametrize(
    ("optimizer", "placement", "kind"),
    [
        (embedding.RowwiseAdagrad(0.1), MIXED, AxisType.Explicit),
        pytest.param(embedding.Adam(0.1, eps=1e-3), "rows", AxisType.Auto, marks=pytest.mark.slow),
        pytest.param(embedding.SGD(0.1), "tables", AxisType.Auto, marks=pytest.mark.slow),
    ],
)
def test_sharded_tables_train_as_one_device_and_load_on_others(
    optimizer, placement, kind, tmp_path
):
    whole, tables = tables_with(optimizer), sharded(optimizer, 4, placement, kind)
    tables.restore(arrays_of(whole))
    for _ in range(2):
        own = stacked(range(4))
        assert_close(JAX, plain_step(tables, own), plain_step(whole, joined(*own)))
    other = sharded(optimizer, 3, {"items": 1}, kind)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", tables.checkpoint())
        checkpointer.wait_until_finished()
        other.restore(checkpointer.restore(tmp_path / "saved", other.checkpoint(), strict=False))
    assert_holds(other, arrays_of(whole))
    with pytest.raises(ValueError, match="tables to have the shapes"):
        other.restore(other.checkpoint() | {"rows": {"users": 20}})


@pytest.mark.parametrize(
    "kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_sharded_parameters_train_as_one_devices(is_sparse, kind):
    def f(tables, *batches):
        return sum(jnp.sin(tables(*x)).sum() for x in batches)

    @nnx.jit(donate_argnums=(0, 1))
    def train(tables, optimizer, *batches):
        if not is_sparse:
            return optimizer.update(tables, nnx.grad(f)(tables, *batches))
        _, gradients = nn.value_and_grad(f, sparse=True)(tables, *batches)
        optimizer.update(tables, gradients.clip_by_global_norm(0.1), skip=~gradients.is_finite())

    whole, tables = tables_with(None), sharded(None, 4, MIXED, kind)
    tables.restore(arrays_of(whole))
    batches = [stacked(range(4)), stacked(range(4, 8))]
    chain = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.1, eps=1e-3))
    for module, given in ((whole, [joined(*x) for x in batches]), (tables, batches)):
        if is_sparse:
            optimizer = nn.Optimizer(module, embedding.RowwiseAdagrad(0.1, eps=1e-3))
        else:
            optimizer = nnx.Optimizer(module, chain, wrt=nnx.Param)
        for _ in range(2):
            train(module, optimizer, *given)
    assert_holds(tables, arrays_of(whole))


def _by_update(saved, fresh, _):
    nnx.update(fresh, nnx.to_pure_dict(nnx.state(saved)))
    return fresh


def _by_merge(saved, fresh, _):
    return nnx.merge(nnx.graphdef(fresh), nnx.state(saved))


def _by_orbax(saved, fresh, path, only=...):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, nnx.state(saved, only))
        checkpointer.wait_until_finished()
        nnx.update(fresh, checkpointer.restore(path, nnx.state(fresh, only)))
    return fresh


def two_tables(optimizer, count=2, placement="rows", seed=0):
    """Their stack has the shape (16, 2) in every layout here."""
    mesh = jax.make_mesh((count,), ("x",), devices=jax.devices()[:count])
    options = {"mesh": mesh, "axis": "x", "placement": placement, "rngs": nnx.Rngs(seed)}
    return nn.ShardedEmbeddingTables({"a": (8, 2), "b": (8, 2)}, optimizer, **options)


@pytest.mark.parametrize("optimizer", [None, embedding.Adagrad(0.1)], ids=["params", "stepping"])
def test_a_sharded_state_loads_only_into_its_own_layout(optimizer, tmp_path):
    saved, same = two_tables(optimizer, seed=1), two_tables(optimizer)
    others = two_tables(optimizer, 4), two_tables(optimizer, placement="tables")
    only_rows = partial(_by_orbax, only=(nnx.Param, nn.Table))
    for i, load in enumerate((_by_update, _by_merge, _by_orbax, only_rows)):
        loaded = load(saved, nnx.clone(same), tmp_path / str(i))
        assert_same(JAX, arrays_of(loaded), arrays_of(saved))
        assert jax.jit(lambda x: x)(loaded).checkpoint()["rows"] == {"a": 8, "b": 8}
        for j, other in enumerate(others):
            before = arrays_of(other)
            with pytest.raises(ValueError, match="on_2_devices"):
                load(saved, other, tmp_path / f"{i}-{j}").checkpoint()
            assert_same(JAX, arrays_of(other), before)


def test_an_optimizers_sharded_state_loads_only_into_its_own_layout():
    def start(count):
        return nn.Optimizer(two_tables(None, count), embedding.Adagrad(0.1))

    _by_update(start(2), start(2), None)
    with pytest.raises(ValueError, match="on_2_devices"):
        _by_update(start(2), start(4), None)


def test_optaxs_sharded_state_steps_only_its_own_layout():
    models = two_tables(None), two_tables(None, placement="tables")
    saved, fresh = (nnx.Optimizer(x, optax.adagrad(0.1), wrt=nnx.Param) for x in models)
    with pytest.raises(ValueError, match="on_2_devices"):
        _by_update(saved, fresh, None).update(models[1], nnx.state(models[1]))


@pytest.mark.slow
def test_too_small_a_capacity_changes_nothing():
    tables = sharded(embedding.Adam(0.1), 4, MIXED, pair_capacity=2)
    before = arrays_of(tables)
    with deferred_error("pair_capacity = 2 is too small"):
        plain_step(tables, stacked(range(4)))
    assert_same(JAX, arrays_of(tables), before)


def test_sharded_hashed_tables_read_the_same_rows():
    options = {"hashed": {"items": True}}
    whole, tables = tables_with(None, **options), sharded(None, 4, "auto", **options)
    tables.restore(arrays_of(whole))
    ids, offsets, weights = stacked(range(4))
    ids = ids.astype(np.int64)
    ids[2, : offsets[2, 3]] = np.resize([-1, 2**32 + 5, -(2**63), 30], offsets[2, 3])
    expected = whole(*joined(ids, offsets, weights))
    assert_close(JAX, nnx.jit(lambda tables: tables(ids, offsets, weights))(tables), expected)
    # As an argument of `jit` the ids are cut. Only one device sees that, and all have to raise.
    ids[[0, 1, 3]], jitted = 0, jax.jit(tables.__call__)
    with pytest.raises(Exception, match="raw ids may have been cut to 32 bits"):
        jitted(ids, offsets, weights).block_until_ready()
    ids[2] = 1
    assert_close(JAX, jitted(ids, offsets, weights), whole(*joined(ids, offsets, weights)))
    columns = {"seen": [[2**40]], "user": [3], "tag": [1], "bought": [[-1]]}
    assert_same(JAX, tables.batch(columns), whole.batch(columns))


def test_sharded_tables_are_neither_gathered_nor_copied():
    shapes = {name: (400_000, width) for name, (_, width) in SHAPES.items()}
    tables = sharded(embedding.Adagrad(0.1), 4, MIXED, shapes=shapes)
    compiled = plain_step.lower(tables, stacked(range(4))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 100_000
    assert "all-gather" not in compiled.as_text()


def test_one_devices_bad_data_is_raised_and_changes_nothing_on_any():
    tables = sharded(embedding.RowwiseAdagrad(0.1), 4, MIXED)
    before, (ids, offsets, weights) = arrays_of(tables), stacked(range(4))
    position = offsets[2, 3]
    ids[2, position] = 21
    words = rf"in feature 'user', indices\[{position}\] = 21 is outside \[0, 21\)"
    assert jnp.isnan(plain_step(tables, [ids, offsets, weights]))
    with pytest.raises(jax.errors.JaxRuntimeError, match=words):
        plain_step(tables, stacked(range(4)))
    assert_same(JAX, arrays_of(tables), before)
    assert jnp.isfinite(plain_step(tables, stacked(range(4))))
    assert tables.step[...] == 1
