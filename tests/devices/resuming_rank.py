"""Saving sharded tables and their optimisers in each of torch's ways, and going on from there."""

import io
import pickletools
import zipfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fixtures import training
from loops_rank import MIXED, Model, of_all
from tables_rank import POOLED, SHAPES, batch
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from ops_torch import embedding, optim
from ops_torch.nn import ShardedEmbeddingTables

FULL = StateDictOptions(full_state_dict=True)
# For each way to train: the tables' own optimiser, and the one to build for the model.
WAYS = {
    "ours": (None, of_all(optim.RowwiseAdagrad, 0.1, eps=1e-3)),
    "stock": (None, of_all(torch.optim.Adam, 0.1, eps=1e-3)),
    "in backward": (embedding.Adam(0.1, eps=1e-3), lambda model: model.tables.as_optimizer()),
    "beside": (embedding.Adam(0.1, eps=1e-3), of_all(torch.optim.AdamW, 0.1, eps=1e-3)),
}


def start(way, placement, seed):
    torch.manual_seed(seed)
    inner, make = WAYS[way]
    model = Model(ShardedEmbeddingTables(SHAPES, inner, placement=placement, **POOLED))
    return DistributedDataParallel(model), make(model)


def train(model, optimizer, step):
    """What all parameters are after the step."""
    model(*batch(dist.get_rank(), step)).backward()
    optimizer.step()
    model.zero_grad()
    return {key: x.clone() for key, x in get_model_state_dict(model, options=FULL).items()}


def stored(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def check_way(way, placement, other_placement, folder):
    model, optimizer = start(way, placement, 0)
    train(model, optimizer, 0)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder)
    full = stored(get_state_dict(model, optimizer, options=FULL))
    on_first = StateDictOptions(full_state_dict=True, cpu_offload=True)
    first = stored(get_state_dict(model, optimizer, options=on_first))
    by_rank = stored([model.state_dict(), optimizer.state_dict()])
    whole = stored([model.module, optimizer])
    expected = train(model, optimizer, 1)
    for name, shape in SHAPES.items():
        assert expected[f"tables.tables.{name}"].shape == shape

    def resume(states, options=None):
        set_state_dict(
            *run, model_state_dict=states[0], optim_state_dict=states[1], options=options
        )
        assert_close(train(*run, 1), expected)

    run = start(way, other_placement, 1)
    dcp.load(states := dict(zip("mo", get_state_dict(*run))), checkpoint_id=folder)
    resume(list(states.values()))
    run = start(way, other_placement, 2)
    resume(torch.load(io.BytesIO(full)), FULL)
    run = start(way, other_placement, 3)
    from_first = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states = torch.load(io.BytesIO(first))
    set_model_state_dict(run[0], states[0], options=from_first)
    set_optimizer_state_dict(*run, states[1], options=from_first)
    assert_close(train(*run, 1), expected)

    run = start(way, placement, 4)
    for part, state in zip(run, torch.load(io.BytesIO(by_rank))):
        part.load_state_dict(state)
    assert_close(train(*run, 1), expected)

    archive = zipfile.ZipFile(io.BytesIO(whole))
    texts = [x for _, x, _ in pickletools.genops(archive.read("archive/data.pkl"))]
    assert [x for x in texts if str(x).startswith(("ops_core", "ops_torch._"))] == []
    model, optimizer = torch.load(io.BytesIO(whole), weights_only=False)
    assert_close(train(DistributedDataParallel(model), optimizer, 1), expected)


def check_the_file_of_another_rank():
    tables = ShardedEmbeddingTables({"a": (6, 1), "b": (9, 1)}, placement="rows")
    files = [None] * dist.get_world_size()
    dist.all_gather_object(files, stored([tables.state_dict(), tables]))
    state, other = torch.load(io.BytesIO(files[dist.get_rank() - 1]), weights_only=False)
    with pytest.raises(ValueError, match="saved by another rank"):
        tables.load_state_dict(state)
    first = torch.load(io.BytesIO(files[0]), weights_only=False)[0]
    with pytest.raises(ValueError, match="saved by another rank"):
        ShardedEmbeddingTables({"a": (6, 1), "b": (9, 1)}).load_state_dict(first)
    with pytest.raises(ValueError, match=r"has the rows that rank \d saved"):
        other(torch.tensor([0, 0]), torch.arange(3))


def check_files_from_when_the_default_was_rows():
    """Each rank's own file, with the flat keys that release 0.2.0 gave an optimiser's state."""
    old = ShardedEmbeddingTables(SHAPES, embedding.Adam(0.1), placement="rows", **POOLED)
    old(*batch(dist.get_rank(), 0)).sin().sum().backward()
    state = old.state_dict()
    flat = {key: x for key, x in state.items() if not key.startswith("tables.")}
    state, flat = torch.load(io.BytesIO(stored([state, flat])))
    new, other = (ShardedEmbeddingTables(SHAPES, embedding.Adam(0.1), **POOLED) for _ in range(2))
    assert len(new["items"].to_local()) in (0, 30)
    new.load_state_dict(state)
    other.load_state_dict({key: state[key] for key in state.keys() - flat.keys()}, strict=False)
    other.as_optimizer().load_state_dict(flat)
    for module in (old, new, other):
        module(*batch(dist.get_rank(), 1)).sin().sum().backward()
    for module in (new, other):
        assert_close(*[get_model_state_dict(x, options=FULL) for x in (module, old)])


def check_assigning_to_meta_tables(folder):
    saved = ShardedEmbeddingTables(SHAPES, embedding.Adam(0.1), placement=MIXED)
    dcp.async_save(saved.state_dict(), checkpoint_id=folder).result()
    tables = ShardedEmbeddingTables(SHAPES, embedding.Adam(0.1), placement="tables")
    dcp.load(tables.state_dict(), checkpoint_id=folder)
    late = ShardedEmbeddingTables(SHAPES, embedding.Adam(0.1), device="meta")
    late.load_state_dict(tables.state_dict(), assign=True)
    for module in (saved, late):
        module(torch.tensor([1, 2, 0]), torch.arange(4)).sum().backward()
    assert_close(*[get_model_state_dict(module, options=FULL) for module in (late, saved)])


def check_what_release_0_2_0_stored():
    stem = f"sharded-{dist.get_rank()}"
    expected = torch.load(training.FOLDER / f"{stem}.expected.pt")
    run = training.start("sharded")
    dcp.load(run["model"].state_dict(), checkpoint_id=training.FOLDER / "sharded")
    for key, state in torch.load(training.FOLDER / f"{stem}.states.pt").items():
        run[key].load_state_dict(state)
    whole = torch.load(training.FOLDER / f"{stem}.whole.pt", weights_only=False)
    for key in ("bottom", "top"):  # Each rank trained its own, and the checkpoint has one rank's.
        run["model"][key].load_state_dict(whole["model"][key].state_dict())
    for resumed in (run, whole):
        assert_close(training.train(resumed, training.AFTER, dist.get_rank()), expected["results"])
        found = resumed["model"].state_dict()
        for key, x in expected["model"].items():
            assert_close(
                found[key].to_local() if hasattr(found[key], "to_local") else found[key], x
            )


def check_resuming(folder):
    check_way("ours", "tables", MIXED, folder / "ours")
    check_way("stock", "rows", "auto", folder / "stock")
    check_way("in backward", MIXED, {"items": 2}, folder / "in backward")
    check_way("beside", "rows", MIXED, folder / "beside")
    check_the_file_of_another_rank()
    check_files_from_when_the_default_was_rows()
    check_assigning_to_meta_tables(folder / "assigned")
    check_what_release_0_2_0_stored()
