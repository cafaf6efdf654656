"""TorchRec's collections, replaced by `accelerate`, against themselves."""

import copy

import pytest
import torch
import torchrec
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torchrec import EmbeddingBagConfig, EmbeddingConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from ops_torch.compat.torchrec import accelerate
from ops_torch.embedding import SGD, Adagrad

KEYS = {"users": ["a"], "films": ["b", "c"], "again": ["a"]}


def bags(keys=KEYS, is_weighted=False):
    torch.manual_seed(0)
    configs = [EmbeddingBagConfig(20, 8, name, feature_names=own) for name, own in keys.items()]
    configs[0].pooling = PoolingType.SUM if is_weighted else PoolingType.MEAN
    return torchrec.EmbeddingBagCollection(configs, is_weighted)


def features(keys=("c", "unused", "a", "b"), **options):
    lengths = torch.randint(4, (6 * len(keys),))
    ids = torch.randint(20, (int(lengths.sum()),))
    return KeyedJaggedTensor(list(keys), ids, torch.rand(len(ids)), lengths, **options)


def assert_train_alike(theirs, loss, batches, optimizer=SGD(0.1), dense=torch.optim.SGD):  # noqa: B008
    ours = accelerate(copy.deepcopy(theirs), optimizer)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    optimizers = [dense(model.parameters(), 0.1) for model in (ours, theirs)]
    for batch in batches:
        for model, own in zip((ours, theirs), optimizers):
            own.zero_grad()
            loss(model, batch).backward()
            own.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-4)
    return ours


def test_a_dlrm_over_many_steps():
    model = DLRM(bags({"users": ["a"], "films": ["b", "c"]}), 4, [8], [8, 1])
    batches = [(torch.randn(6, 4), features(), torch.rand(6, 1)) for _ in range(50)]
    ours = assert_train_alike(
        model,
        lambda model, x: (model(*x[:2]) - x[2]).square().mean(),
        batches,
        Adagrad(0.1, eps=1e-2),
        lambda parameters, lr: torch.optim.Adagrad(parameters, lr, eps=1e-2),
    )
    model.load_state_dict(ours.state_dict())
    ours.load_state_dict(model.state_dict())


@pytest.mark.parametrize("is_weighted", [False, True])
def test_shared_features_in_any_order(is_weighted):
    theirs = bags(is_weighted=is_weighted)
    ours = assert_train_alike(theirs, lambda f, x: f(x).values().sin().sum(), [features()] * 3)
    one, other = (model(features()) for model in (ours, theirs))
    assert (one.keys(), one.length_per_key()) == (other.keys(), other.length_per_key())
    assert ours.embedding_bags["films"].weight.shape == (20, 8)
    with pytest.raises(KeyError, match=r"have no \['b'\]"):
        ours(features("ac"))


def test_weights_that_are_learned():
    processor = PositionWeightedModuleCollection({"a": 3, "b": 3, "c": 3})
    model = FeatureProcessedEmbeddingBagCollection(bags(is_weighted=True), processor)
    assert_train_alike(model, lambda f, x: f(x).values().sin().sum(), [features("abc")] * 3)


def test_a_batch_that_keeps_only_distinct_bags():
    theirs = bags(is_weighted=True)
    inverse = ["c", "b", "a"], torch.tensor([[0, 0, 0, 0], [2, 1, 0, 2], [1, 0, 0, 1]])
    batch = features("a", stride_per_key_per_rank=[[6]])
    batch = KeyedJaggedTensor(
        ["a", "b", "c"],
        batch.values(),
        batch.weights(),
        batch.lengths(),
        stride_per_key_per_rank=[[2], [3], [1]],
        inverse_indices=inverse,
    )
    assert_train_alike(theirs, lambda f, x: f(x).values().sin().sum(), [batch] * 2)


def test_sequences():
    configs = [EmbeddingConfig(20, 8, name, feature_names=own) for name, own in KEYS.items()]
    theirs, batch = torchrec.EmbeddingCollection(configs, need_indices=True), features()

    def loss(model, batch):
        return sum(i * x.values().sin().sum() for i, x in enumerate(model(batch).values()))

    one, other = assert_train_alike(theirs, loss, [batch] * 3)(batch), theirs(batch)
    assert list(one) == list(other)
    for x, y in zip(one.values(), other.values()):
        torch.testing.assert_close(
            (x.values(), x.lengths(), x.weights()), (y.values(), y.lengths(), y.weights())
        )


def test_the_optimizers_state_is_saved_apart():
    ours, batch = accelerate(bags(), Adagrad(0.1)), features()
    ours(batch).values().sin().sum().backward()
    resumed = accelerate(bags(), Adagrad(0.1))
    resumed.load_state_dict(ours.state_dict())
    resumed.as_optimizer().load_state_dict(ours.as_optimizer().state_dict())
    for model in (ours, resumed):
        model(batch).values().sin().sum().backward()
    torch.testing.assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"squares\.users does not fit"):
        accelerate(bags(), SGD(1)).as_optimizer().load_state_dict(ours.as_optimizer().state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_from_the_meta_device_starts_its_optimizer(assign):
    with torch.device("meta"):
        lazy = accelerate(bags(), Adagrad(0.1))
    ours, batch = accelerate(bags(), Adagrad(0.1)), features()
    if not assign:
        lazy.to_empty(device="cpu")
    lazy.load_state_dict(copy.deepcopy(get_model_state_dict(ours)), assign=assign)
    for model in (ours, lazy):
        model(batch).values().sin().sum().backward()
    torch.testing.assert_close(lazy.state_dict(), ours.state_dict(), rtol=0, atol=0)
    with pytest.raises(AttributeError, match="cannot be replaced"):
        ours.embedding_bags["users"].weight = torch.zeros(20, 8)


def test_what_would_train_differently_is_refused():
    tied = torch.nn.Sequential(bags(), torch.nn.Linear(8, 20))
    tied[1].weight = tied[0].embedding_bags["films"].weight
    half_frozen = bags()
    half_frozen.embedding_bags["users"].requires_grad_(False)
    for model, words in [(tied, "tied"), (half_frozen, "or none"), (tied[1], "collections")]:
        with pytest.raises(ValueError, match=words):
            accelerate(model, SGD(1))
    twice = accelerate(torch.nn.Sequential(*[bags()] * 2), SGD(1))
    assert twice[0] is twice[1] and type(twice[0]) is not torchrec.EmbeddingBagCollection
