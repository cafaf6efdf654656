"""Sharded tables in a `state_dict`, where torch's checkpoint helpers need them to be DTensors.

Importing DTensor takes half a second, so this module is imported when it is first needed.
"""

from __future__ import annotations

import copy
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from ops_torch import _private

ShardedRows: TypeAlias = Any  # The class is in sharded_rows.py, which imports this module.


class _Alone(dist.ProcessGroup):
    """A group of one rank, over which torch can broadcast a loaded state without any effect."""

    def broadcast(self, *_: Any) -> None:  # type: ignore[override]
        return None


class _OneRank(DeviceMesh):
    def get_group(self, mesh_dim: Any = None) -> dist.ProcessGroup:
        return _Alone(0, 1)  # type: ignore[call-arg]


class _WholeTable(DTensor):
    """A table that one rank holds whole. Gathering it sends it to all ranks of its group."""

    table: ShardedRows

    @property
    def device_mesh(self) -> DeviceMesh:
        return _mesh_of_holder(self.table, _OneRank)

    def redistribute(self, *_: Any, **__: Any) -> DTensor:
        return DTensor.from_local(self.full_tensor(), _mesh_of_group(self.table), [Replicate()])

    def full_tensor(self, **_: Any) -> Tensor:
        return self.table.full_tensor()

    def to_local(self, **_: Any) -> Tensor:
        """Other ranks get no rows, in a shape into which torch can copy a broadcast state."""
        local = self.table.local_rows
        return local if len(local) > 0 else local.new_empty(0, *self.shape)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return as_dtensor(copy.deepcopy(self.table))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain_dtensor(self.table).__reduce_ex__(protocol)


def _mesh_of_group(x: ShardedRows) -> DeviceMesh:
    group: Any = x.row_layout.group or dist.group.WORLD
    return DeviceMesh.from_group(group, "cpu" if x.is_meta else x.device.type)


def _mesh_of_holder(x: ShardedRows, kind: type[DeviceMesh]) -> DeviceMesh:
    mesh = _mesh_of_group(x)
    ranks = mesh.mesh[x.row_layout.holders].tolist()
    return _private.mesh_without_group(kind, mesh.device_type, ranks)


def _plain_dtensor(x: ShardedRows) -> DTensor:
    is_whole = len(x.row_layout.holders) == 1
    mesh = _mesh_of_holder(x, DeviceMesh) if is_whole else _mesh_of_group(x)
    placement = Replicate() if is_whole else Shard(0)
    return DTensor.from_local(x.local_rows, mesh, [placement], shape=x.shape, stride=x.stride())


def as_dtensor(x: ShardedRows) -> DTensor:
    """A DTensor that shares its memory with `x`."""
    saved: Any = _plain_dtensor(x)
    if len(x.row_layout.holders) == 1:
        saved.__class__, saved.table = _WholeTable, x.detach()
    return saved


def _gathered(given: DTensor, like: ShardedRows) -> Tensor | None:
    """The whole of `given`, or None if any rank has read the file of another.

    A DTensor from a file trusts the mesh that it was saved with, and would gather in silence.
    """
    if given.placements != (Shard(0),):
        return given.full_tensor()
    mesh, here, local = given.device_mesh, _mesh_of_group(like), given.to_local()
    if mesh.mesh.tolist() != here.mesh.tolist():
        is_live = dist.get_process_group_ranks(mesh.get_group()) == mesh.mesh.tolist()
        return given.full_tensor() if is_live else None
    local = local if like.is_meta else local.to(like.device)
    is_foreign = mesh.get_coordinate() != here.get_coordinate()
    if like.row_layout.ranks().max(local.new_full((1,), is_foreign, dtype=torch.int32)):
        return None
    layout: Any = {"shape": given.shape, "stride": given.stride()}
    return DTensor.from_local(local, here, given.placements, **layout).full_tensor()


def rows_in(given: DTensor, like: ShardedRows) -> Tensor:
    """This rank's rows of `like`, taken from a DTensor. Only another layout needs a gather."""
    wanted = _plain_dtensor(like)
    mesh, here = given.device_mesh, wanted.device_mesh
    if (mesh.mesh.tolist(), given.placements) == (here.mesh.tolist(), wanted.placements):
        if mesh.get_coordinate() == here.get_coordinate():
            return given.to_local().reshape(len(like.local_rows), *given.shape[1:])
    elif (whole := _gathered(given, like)) is not None and len(whole) == len(like):
        return whole[like.row_layout.rows]
    raise ValueError(
        "a sharded table: this rank's rows were saved by another rank. To load with another "
        "placement, save with torch.distributed.checkpoint"
    )
