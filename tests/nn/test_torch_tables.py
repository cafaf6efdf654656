"""`ops_torch.nn.EmbeddingTables`, against the ops that it is made of and dense autograd."""

import copy
import io

import pytest
import torch
from embedding_batches import batch_of
from examples_of_ops import assert_same
from frontends import TORCH
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from ops_torch import embedding
from ops_torch.nn import EmbeddingTables

SHAPES = {"users": (20, 3), "items": (30, 5)}
FEATURES = {"seen": "items", "user": "users", "bought": "items"}
OPTIONS = {"features": [1, 0, 1], "reduce": ["mean", "sum", "sum"]}


def batch(seed):
    return TORCH.arrays(batch_of([30, 20, 30], 6, seed))


def tables_with(optimizer, **options):
    torch.manual_seed(0)
    options = {"features": FEATURES, "reduce": {"seen": "mean"}} | options
    return EmbeddingTables(SHAPES, optimizer, **options)


class Model(torch.nn.Module):
    def __init__(self, optimizer, **options):
        super().__init__()
        self.tables, self.top = tables_with(optimizer, **options), torch.nn.Linear(13, 1)

    def forward(self, *batch):
        return self.top(self.tables(*batch).relu_()).square().sum()


def train(model, dense, steps):
    for seed in steps:
        dense.zero_grad()
        model(*batch(seed)).backward()
        dense.step()


def test_it_trains_as_a_dense_optimizer_does_with_a_schedule():
    model = Model(embedding.Adagrad(0.1, eps=1e-3))
    tables = [torch.nn.Parameter(model.tables[name].clone()) for name in SHAPES]
    top = copy.deepcopy(model.top)
    ours = [torch.optim.SGD(model.parameters(), 0.1), model.tables.as_optimizer()]
    theirs = [torch.optim.SGD(top.parameters(), 0.1), torch.optim.Adagrad(tables, 0.1, eps=1e-3)]
    schedulers = [torch.optim.lr_scheduler.StepLR(own[1], 2, 0.5) for own in (ours, theirs)]
    for seed in range(7):
        model(*batch(seed)).backward()
        top(embedding.lookup(tables, *batch(seed), **OPTIONS).relu()).square().sum().backward()
        for own in (*ours, *theirs, *schedulers):
            own.step()
        for own in (*ours, *theirs):
            own.zero_grad()
    torch.testing.assert_close([model.tables[name] for name in SHAPES], tables)
    torch.testing.assert_close(model.top.weight, top.weight)
    assert model.tables.learning_rate.item() == pytest.approx(0.1 / 8)


def test_a_rate_that_is_set_by_hand_counts_at_once():
    tables = tables_with(embedding.SGD(1))
    tables, handle = copy.deepcopy((tables, tables.as_optimizer()))
    handle.param_groups[0]["lr"] = 0.25
    assert tables.learning_rate.item() == 0.25
    torch.optim.lr_scheduler.StepLR(handle, 2)
    (resumed := tables.as_optimizer()).load_state_dict(handle.state_dict())
    assert resumed.param_groups[0]["initial_lr"] == 0.25


def test_torchs_helpers_take_a_model_with_tables():
    model = Model(embedding.Adam(0.1))
    model(*batch(0)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1, float("inf"))
    torch.optim.Adafactor(model.parameters()).step()
    set_model_state_dict(other := Model(embedding.Adam(0.1)), get_model_state_dict(model))
    assert_same(TORCH, dict(other.state_dict()), dict(model.state_dict()))


@pytest.mark.parametrize("how", ["eager", "whole", "each"])
def test_two_lookups_before_one_backward_pass(how):
    """With SGD, two steps are one by the sum. The weights' gradients need the rows as they were."""
    tables, batches = tables_with(embedding.SGD(0.5)), [batch(0), batch(0)]
    dense = [tables[name].clone().requires_grad_() for name in SHAPES]
    weights = [torch.rand(len(ids), requires_grad=True) for ids, _ in batches]

    def loss(look_up):
        first, second = (look_up(*own, weights=w) for own, w in zip(batches, weights))
        return (first * second.cos()).sum()

    expected = torch.autograd.grad(
        loss(lambda *x, weights: embedding.lookup(dense, *x, weights=weights, **OPTIONS)),
        dense + weights,
    )
    each = torch.compile(tables, fullgraph=True, backend="aot_eager") if how == "each" else tables
    whole = torch.compile(loss, fullgraph=True, backend="aot_eager") if how == "whole" else loss
    whole(each).backward()
    torch.testing.assert_close([w.grad for w in weights], list(expected[2:]))
    for name, x, gradient in zip(SHAPES, dense, expected):
        torch.testing.assert_close(tables[name], x - 0.5 * gradient)
    assert tables.step.item() == 2


def test_inductor_updates_in_place_and_follows_the_rate():
    tables = EmbeddingTables({"a": (200_000, 4)}, embedding.RowwiseAdagrad(1), init=torch.zero_)
    ids, offsets = torch.tensor([5, 6]), torch.tensor([0, 1])
    compiled = torch.compile(
        lambda: (tables(ids, offsets) + tables(ids, offsets + 1)).sum(), fullgraph=True
    )
    compiled().backward()
    tables.learning_rate.fill_(2**0.5)
    with (
        torch.profiler.profile(profile_memory=True) as profile,
        torch.compiler.set_stance("fail_on_recompile"),
    ):
        compiled().backward()
    assert max(event.cpu_memory_usage for event in profile.events()) < tables["a"].nbytes / 100
    TORCH.assert_close(tables["a"][4:8, 0], [0, -2, -2, 0])


def test_nothing_changes_unless_it_is_training():
    model = Model(embedding.Adam(0.1))
    before, expected = copy.deepcopy(model.tables.state_dict()), model(*batch(0))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(model(*batch(0)), expected)
    torch.autograd.grad(model(*batch(0)), model.top.weight)
    model.eval()(*batch(0)).backward()
    model.train().tables.requires_grad_(False)
    model(*batch(0)).backward()
    assert_same(TORCH, dict(model.tables.state_dict()), dict(before))


@pytest.mark.parametrize("way", ["copy", "assign", "whole"])
def test_a_resumed_run_gives_the_same_bits(way):
    def start():
        model = Model(embedding.Adam(0.1), dtype={"items": torch.bfloat16})
        return model, torch.optim.SGD(model.parameters(), 0.01)

    model, dense = start()
    model.tables.learning_rate.fill_(0.03)
    train(model, dense, range(3))
    torch.save(model if way == "whole" else model.state_dict(), file := io.BytesIO())
    train(model, dense, range(3, 6))
    resumed = torch.load(io.BytesIO(file.getvalue()), weights_only=way != "whole")
    if way != "whole":
        with torch.device("meta" if way == "assign" else "cpu"):
            saved, resumed = resumed, start()[0]
        resumed.load_state_dict(saved, assign=way == "assign")
    train(resumed, torch.optim.SGD(resumed.parameters(), 0.01), range(3, 6))
    assert_same(TORCH, dict(resumed.state_dict()), dict(model.state_dict()))


def test_a_checkpoint_that_does_not_fit_is_refused():
    tables, saved = tables_with(embedding.Adagrad(1)), tables_with(embedding.Adam(1)).state_dict()
    with pytest.raises(RuntimeError, match=r"Unexpected.*means\.users"):
        tables.load_state_dict(saved)
    with pytest.raises(RuntimeError, match=r"Missing.*squares\.users"):
        tables.load_state_dict(tables_with(embedding.SGD(1)).state_dict())
    with pytest.raises(RuntimeError, match=r"squares\.items has shape \(30,\), not \(30, 5\)"):
        tables.load_state_dict(tables_with(embedding.RowwiseAdagrad(1)).state_dict())


@pytest.mark.parametrize(("dtype", "state"), [(torch.half, torch.float), (torch.double,) * 2])
def test_casting_never_rounds_the_state(dtype, state):
    tables = tables_with(embedding.Adagrad(0.1)).to(dtype)
    tables(*batch(0)).sum().backward()
    saved = tables.state_dict()
    assert (saved["tables.users"].dtype, saved["squares.users"].dtype) == (dtype, state)
    assert saved["squares.users"].any() and tables.learning_rate.item() == pytest.approx(0.1)


def test_an_error_has_the_features_name():
    with pytest.raises(ValueError, match=r"in feature 'user', indices\[1\] = 20 is outside"):
        tables_with(embedding.SGD(1))(torch.tensor([20, 20]), torch.tensor([0, 1, 2, 2]))


@pytest.mark.parametrize(
    "options",
    [{"features": {"a": "b"}}, {"reduce": {"a": "sum"}}, {"reduce": "none"}, {"init": {"a": None}}],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match="EmbeddingTables: expected"):
        tables_with(embedding.SGD(1), **options)
