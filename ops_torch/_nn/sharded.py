"""Named tables across the ranks of a process group."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ops_core._ops.embedding.optimizers import Optimizer, zeros_on_huge_pages
from ops_core._ops.embedding.schema import by_name
from ops_torch._nn.tables import Init
from ops_torch._nn.trained import KINDS, Trained
from ops_torch.distributed import Sharding


class ShardedEmbeddingTables(Trained):
    """`EmbeddingTables`, of which each rank of `group` holds a part and looks up its own batch.

    `placement` and `pair_capacity` are those of `distributed.Sharding`. `init` fills a rank's part
    of a table. Every rank runs each forward and backward pass, and a step follows the sum of all
    their losses. `state_dict` has the keys of `EmbeddingTables`, and suits torch's distributed
    checkpoints: a split table is a DTensor, and a whole one is on its own rank.
    """

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        optimizer: Optimizer,
        *,
        group: dist.ProcessGroup | None = None,
        placement: str | Mapping[str, str | int] = "rows",
        features: Mapping[str, str] | None = None,
        reduce: str | Mapping[str, str] = "sum",
        dtype: Any = "float32",
        out_of_range: str = "raise",
        pair_capacity: int | None = None,
        init: Init | Mapping[str, Init] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        op, xp, like = "ShardedEmbeddingTables", Sharding._xp, torch.empty(0, device=device)
        ranks = xp.group(op, group)
        sharding = Sharding(
            tables,
            ranks.size,
            placement=placement,
            features=features,
            reduce=reduce,
            dtype=dtype,
            out_of_range=out_of_range,
            pair_capacity=pair_capacity,
        )
        super().__init__(
            optimizer,
            [zeros_on_huge_pages(xp, x[:2], x.dtype, like) for x in sharding.stacks],
            sharding._options(),
        )
        self.sharding, self._group, self._rank = sharding, group, ranks.rank()
        schema = sharding._schema
        inits = by_name(op, "init", init, schema.names, None)
        # Ranks that were seeded alike have to draw different rows, and then go on alike.
        seed = int(torch.randint(2**62, (), device="cpu")) + self._rank
        with torch.random.fork_rng([like.device] if like.is_cuda else []):
            generators = torch.cuda.default_generators if like.is_cuda else ()
            (generators[like.device.index] if generators else torch.default_generator).manual_seed(
                seed
            )
            for name, _, rows, stack, start in sharding.pieces(self._rank):
                number = schema.names.index(name)
                part, bound = (
                    self._arrays("tables")[stack][start : start + rows],
                    schema.bound(number),
                )
                part.uniform_(-bound, bound) if inits[number] is None else inits[number](part)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, indices: torch.Tensor, offsets: torch.Tensor, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """What `embedding.lookup` gives for this rank's batch, in float32 or wider."""
        routed = self.sharding.route(indices, offsets, weights=weights, group=self._group)
        own = self._looked_up(routed.indices, routed.offsets, routed.weights)
        return self.sharding._returned(own, routed, self._group)

    def extra_repr(self) -> str:
        return f"{self.sharding._schema}, {self.optimizer}"

    def _keep(self, name: str, x: torch.Tensor) -> None:
        # DistributedDataParallel would overwrite a buffer with the first rank's.
        setattr(self, name, x)

    def _entries(self, kind: str) -> Iterator[tuple[str, Any]]:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        if not (arrays := self._arrays(kind)):
            return
        group = self._group or dist.group.WORLD
        mesh = DeviceMesh.from_group(group, arrays[0].device.type)  # type: ignore[arg-type]
        schema, places = self.sharding._schema, self.sharding._placement.places
        for name, _, rows, stack, start in self.sharding.pieces(self._rank):
            number, part = schema.names.index(name), arrays[stack][start : start + rows]
            if places[number].is_split:
                shape = torch.Size(schema.shapes[number][: part.ndim])
                part = DTensor.from_local(part, mesh, [Shard(0)], shape=shape, stride=part.stride())
            yield f"{kind}.{name}", part

    def _restore(self, own: Any, given: Any, assign: bool) -> None:
        if assign and own.is_meta:
            raise ValueError("ShardedEmbeddingTables: call to_empty, and load without assign=True")
        if hasattr(own, "to_local"):
            if hasattr(given, "to_local"):
                given = given.redistribute(own.device_mesh, own.placements).to_local()
            else:
                share = -(-len(given) // own.device_mesh.size())
                given = given[self._rank * share : (self._rank + 1) * share]
            own = own.to_local()
        own.copy_(given)

    def _is_elsewhere(self, key: str) -> bool:
        kind, _, name = key.partition(".")
        return kind in KINDS and bool(self._arrays(kind)) and name in self.sharding._schema.names
