"""What each rank does in the races of sharded tables: one TorchRec model, sharded in each way."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ops_torch
from parity._tree import NDArray

RATE, DENSE_INPUTS = 0.01, 13
# With a tiny one, Adagrad would magnify rounding, and the results could not be compared.
EPS = 1e-3
CPU = torch.device("cpu")

# Each takes a model and its collection, and gives the model to call and the optimisers to step.
Way = Callable[[Any, Any], tuple[Any, list[Any]]]


class Job(NamedTuple):
    heights: list[int]
    width: int
    size: int  # The examples on each rank.
    ids: NDArray  # By rank, batch, table and id.
    is_dlrm: bool


def ours(in_backward: bool, shares_memory: bool, model: Any, bags: Any) -> tuple[Any, list[Any]]:
    os.environ["JAGGED_OPS_SHARED_MEMORY"] = str(int(shares_memory))
    inner = ops_torch.embedding.RowwiseAdagrad(RATE, EPS) if in_backward else None
    ops_torch.compat.torchrec.accelerate(model, inner, placement="auto")
    outer = [] if inner else [ops_torch.optim.RowwiseAdagrad(bags.parameters(), RATE, eps=EPS)]
    if model.has_dense_layers:  # With the settings that `DistributedModelParallel` gives it.
        model = DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
    return model, outer


def theirs(plan: str, size: int, model: Any, bags: Any) -> tuple[Any, list[Any]]:
    """`DistributedModelParallel` on FBGEMM's fused tables, which check no ids."""
    from fbgemm_gpu.split_table_batched_embeddings_ops_training import BoundsCheckMode
    from torchrec.distributed import DistributedModelParallel, planner, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan
    from torchrec.optim import RowWiseAdagrad
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    ranks, rows = dist.get_world_size(), {k: x.clone() for k, x in bags.state_dict().items()}
    path = next(name for name, x in model.named_modules() if x is bags)
    sharder: Any = EmbeddingBagCollectionSharder({"bounds_check_mode": BoundsCheckMode.NONE})
    apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": RATE, "eps": EPS})
    if plan == "planner":
        search = planner.EmbeddingShardingPlanner(planner.Topology(ranks, "cpu"), batch_size=size)
        chosen = search.collective_plan(model, [sharder], dist.group.WORLD)
    else:
        places = {
            x.name: sharding_plan.data_parallel()
            if plan == "small tables replicated" and x.num_embeddings <= size
            else sharding_plan.table_wise(rank=number % ranks)
            for number, x in enumerate(bags.embedding_bag_configs())
        }
        options = {"local_size": ranks, "world_size": ranks, "device_type": "cpu"}
        by_table = sharding_plan.construct_module_sharding_plan(bags, places, sharder, **options)
        chosen = ShardingPlan({path: by_table})
    sharded = DistributedModelParallel(model, device=CPU, plan=chosen, sharders=[sharder])
    bags = sharded.module.get_submodule(path)
    _put_back(rows, bags.state_dict())
    replicated = [x for _, x in in_backward_optimizer_filter(bags.named_parameters())]
    return sharded, [RowWiseAdagrad(replicated, RATE, eps=EPS)] if replicated else []


def _put_back(rows: Mapping[str, torch.Tensor], sharded: Mapping[str, Any]) -> None:
    """Sharding draws the rows anew, and both sides have to start from the same."""
    for key, x in sharded.items():
        if not hasattr(x, "local_shards"):
            x.copy_(rows[key])
            continue
        for shard in x.local_shards():
            (row, column), (height, width) = shard.metadata.shard_offsets, shard.tensor.shape
            shard.tensor.copy_(rows[key][row : row + height, column : column + width])


class _Model(torch.nn.Module):
    def __init__(self, bags: Any, job: Job) -> None:
        from torchrec.models.dlrm import DLRM

        super().__init__()
        self.has_dense_layers = job.is_dlrm
        self.inner = DLRM(bags, DENSE_INPUTS, [64, job.width], [64, 1]) if job.is_dlrm else bags

    def forward(self, inputs: torch.Tensor, features: Any) -> Any:
        return self.inner(inputs, features) if self.has_dense_layers else self.inner(features)


def training_step(job: Job, way: Way) -> Callable[[], NDArray]:
    """The step gives a sample of the model's result, which follows from a round of updates."""
    import torchrec

    torch.manual_seed(0)
    keys = [f"feature_{i}" for i in range(len(job.heights))]
    configs = [torchrec.EmbeddingBagConfig(x, job.width, key) for x, key in zip(job.heights, keys)]
    bags = torchrec.EmbeddingBagCollection(configs, device=CPU)
    model, tables = _Model(bags, job), set(bags.parameters())
    dense = [x for x in model.parameters() if x not in tables]
    model, optimizers = way(model, bags)
    optimizers += [torch.optim.SGD(dense, RATE)] if dense else []

    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(job.size, DENSE_INPUTS)
    cotangent = torch.rand(job.size, len(keys) * job.width) - 0.5
    batches = torch.from_numpy(job.ids[dist.get_rank()]).flatten(1)
    lengths = torch.full((len(keys) * job.size,), job.ids.shape[-1] // job.size)
    turns = itertools.cycle(batches)

    def forward() -> Any:
        return model(inputs, torchrec.KeyedJaggedTensor(keys, next(turns), lengths=lengths))

    columns = torch.zeros(1, dtype=torch.int64)
    if not job.is_dlrm:  # TorchRec orders the features by rank, and need not pay to undo that.
        with torch.no_grad():
            order = torch.tensor([keys.index(key) for key in list(forward().keys())])
        cotangent = cotangent.view(job.size, len(keys), job.width)[:, order].flatten(1)
        columns = order.argsort() * job.width

    def step() -> NDArray:
        for optimizer in optimizers:
            optimizer.zero_grad()
        if job.is_dlrm:
            ((out := forward()) - 1).square().mean().backward()
        else:
            (out := forward().values()).backward(cotangent)
        for optimizer in optimizers:
            optimizer.step()
        return out.detach()[:: max(1, job.size // 64), columns].numpy()

    for _ in batches:
        step()
    return step
