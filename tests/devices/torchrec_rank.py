"""TorchRec's collections, sharded by `accelerate`, against stock ones under DDP."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from compat.torchrec_models import bags, features, loss_of, sequences
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from ops_torch import embedding, optim
from ops_torch.compat.torchrec import accelerate, fusion_report

FULL = StateDictOptions(full_state_dict=True)


class Model(torch.nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.bags, self.weighted = bags(device=device), bags({"users": ["b"]}, True, device)
        self.sequences, self.gain = sequences(), torch.nn.Parameter(torch.ones(()))

    def forward(self, batch):
        return self.gain * sum(loss_of(collection, batch) for collection in self.children())


def train(model, optimizers, steps=range(2)):
    for step in steps:
        torch.manual_seed(10 * step + dist.get_rank())
        model.zero_grad()
        model(features(size=2 + dist.get_rank())).backward()
        for optimizer in optimizers:
            optimizer.step()
    return copy.deepcopy(get_model_state_dict(model, options=FULL))


def different_on_each_rank():
    model = Model()
    with torch.no_grad():
        for x in model.parameters():
            x += dist.get_rank()
    return model


def check_training():
    """All start from the first rank's rows, and take the mean of the ranks' gradients."""
    stock = DistributedDataParallel(different_on_each_rank())
    expected = train(stock, [torch.optim.Adagrad(stock.parameters(), 0.1, eps=0.5)])
    for inner, placement in [(None, "auto"), (embedding.Adagrad(0.1, 0.5), {"films": 2})]:
        model = accelerate(different_on_each_rank(), inner, placement=placement)
        assert set(fusion_report(model).values()) == {"fused"}
        held = [len(x.to_local()) for x in model.parameters() if x.ndim]
        assert sum(held) == ([60, 40, 40] if inner is None else [35, 35, 70])[dist.get_rank()]
        outer = optim.Adagrad(model.parameters(), 0.1, eps=0.5)
        assert_close(train(DistributedDataParallel(model), [outer]), expected)
    for kind in (torch.optim.Adagrad, optim.Adagrad):
        early = kind((model := different_on_each_rank()).parameters(), 0.1, eps=0.5)
        model = DistributedDataParallel(accelerate(accelerate(model), group=dist.group.WORLD))
        assert_close(train(model, [early]), expected)


def check_resuming(folder):
    def start(placement, device=None):
        model = accelerate(Model(device), embedding.Adam(0.1, eps=1e-3), placement=placement)
        return model, [collection.as_optimizer() for collection in model.children()]

    model, optimizers = start("auto")
    train(model, optimizers, [0])
    dcp.save(dict(zip("mo", get_state_dict(model, optimizers))), checkpoint_id=folder)
    torch.save(model, file := io.BytesIO())
    assert b"torchrec._" not in file.getvalue() and b"ops_core" not in file.getvalue()
    copied, expected = copy.deepcopy(model), train(model, optimizers, [1])
    for other in (copied, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_close(train(other, [], [1]), expected)

    run = start("rows", torch.device("meta"))
    rows = run[0].bags.embedding_bags["films"].weight.full_tensor()
    assert len(rows.unique()) == rows.numel() and rows.abs().max() <= 20**-0.5
    dcp.load(states := dict(zip("mo", get_state_dict(*run))), checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=states["m"], optim_state_dict=states["o"])
    assert_close(train(*run, [1]), expected)


def check_refusals():
    tied, hooked, stepping, used = (Model() for _ in range(4))
    tied.head = torch.nn.Linear(8, 20)
    tied.head.weight = tied.sequences.embeddings["again"].weight
    hooked.sequences.embeddings["again"].register_forward_hook(lambda *_: None)
    apply_optimizer_in_backward(torch.optim.SGD, stepping.sequences.parameters(), {"lr": 1})
    view = used.sequences.embeddings["again"].weight[0]
    for model, placement, words in [
        (tied, "auto", "'again', as it is tied"),
        (hooked, "auto", "'again' has a hook"),
        (stepping, "auto", "Pass the optimizer with the placement"),
        (used, "auto", "Shard the model before using it"),
        (DistributedDataParallel(Model()), "auto", "before DistributedDataParallel"),
        (Model(), {"film": 0}, "placement to have keys among"),
        (Model(), dist.get_rank(), "the same tables and placement on every rank"),
    ]:
        with pytest.raises(ValueError, match=words):
            accelerate(model, placement=placement)
        assert all(type(x) is torch.nn.Parameter for x in model.parameters())
    del view

    collection = accelerate(bags(), placement="auto")
    with pytest.raises(ValueError, match="sharded already"):
        accelerate(collection, placement="auto")
    with pytest.raises((KeyError, ValueError), match=r"the features have no \['c'\]"):
        collection(features(("a", "b") if dist.get_rank() == 1 else ("a", "b", "c")))
    collection.embedding_bags["films"].max_norm = 1.0
    with pytest.raises(RuntimeError, match=r"cannot read sharded tables, as .* a max_norm"):
        collection(features())


def check_torchrec(folder):
    check_training()
    check_resuming(folder / "torchrec")
    check_refusals()
