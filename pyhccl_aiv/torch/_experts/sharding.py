"""Which experts a rank owns, and the conversions between full tensors, local shards and DTensors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ..._communicator import Communicator
from ..._core.validation import validate_integer
from .._groups import Group, is_dtensor, resolve_group

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Split(NamedTuple):
    """The effect of one mesh dimension: a rank holds one of the chunks along tensor axis `axis`."""

    axis: int
    chunk_index: int
    chunk_count: int


class ExpertSharding:
    """An even partition of `num_experts` over the ranks of `group`.

    `mesh` is the 1-D mesh of the parameters, or None on a `Communicator`, where they are plain tensors.
    """

    def __init__(self, num_experts: int, group: Group, device: torch.device) -> None:
        self.group = resolved = resolve_group(group)
        self.mesh: dist.DeviceMesh | None = None
        if isinstance(resolved, Communicator):
            self.rank, self.size = resolved.rank, resolved.size
        else:
            self.rank, self.size = resolved.rank(), resolved.size()
            self.mesh = group if isinstance(group, dist.DeviceMesh) else _create_mesh(resolved, device)
            if self.mesh.mesh.tolist() != dist.get_process_group_ranks(resolved):
                raise ValueError(
                    f"the mesh orders its ranks as {self.mesh.mesh.tolist()}, but its process group as "
                    f"{dist.get_process_group_ranks(resolved)}: use a mesh with ascending ranks"
                )
        self.num_experts = validate_integer("num_experts", num_experts, 1)
        local_count, remainder = divmod(self.num_experts, self.size)
        if remainder:
            raise ValueError(f"num_experts ({num_experts}) must be a multiple of the {self.size} ranks")
        self.local_experts = range(self.rank * local_count, (self.rank + 1) * local_count)
        self.splits = [Split(0, self.rank, self.size)] if self.size > 1 else []

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def select_local(self, full: Tensor) -> Tensor:
        """Copies this rank's experts from a tensor of shape [num_experts, ...]."""
        return full[self.local_experts.start : self.local_experts.stop].clone(
            memory_format=torch.contiguous_format
        )

    def create_parameter(self, local: Tensor) -> torch.nn.Parameter:
        """Returns a parameter whose local shard is `local`, of shape [len(local_experts), ...]."""
        return torch.nn.Parameter(local if self.mesh is None else self._wrap(local))

    def distribute_like(self, local: Tensor, parameter: Tensor) -> Tensor:
        """Gives this rank's experts the layout of `parameter`, which FSDP2 may have sharded further."""
        if not is_dtensor(parameter):
            return local
        shape = (self.num_experts, *local.shape[1:])
        fsdp_splits = get_splits(parameter)[: -1 if self.splits else None]
        for axis, index, count in fsdp_splits:
            chunks = local.chunk(count, axis)
            local = (chunks[index] if index < len(chunks) else local.narrow(axis, 0, 0)).contiguous()
        return wrap_like(local, parameter, shape)

    def all_gather(self, local: Tensor) -> Tensor:
        """Concatenates the `local` of all ranks along axis 0. Every rank must call it."""
        if isinstance(self.group, Communicator):
            gathered: Tensor = self.group.all_gather(local.detach())
            return gathered
        return self._wrap(local.detach()).full_tensor()

    def _wrap(self, local: Tensor) -> DTensor:
        from torch.distributed.tensor import DTensor, Shard

        return DTensor.from_local(local, self.mesh, [Shard(0)])


def get_local(tensor: Tensor) -> Tensor:
    """Returns the local shard of a DTensor, or a plain tensor itself."""
    return tensor.to_local() if is_dtensor(tensor) else tensor


def get_splits(tensor: DTensor) -> list[Split]:
    """Describes the local shard. An unpickled DTensor describes that of the rank that saved it."""
    mesh = tensor.device_mesh
    dimensions = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=True)
    # FSDP2's strided shard has a `dim`, but is not a `Shard`.
    return [
        Split(placement.dim, index, count)
        for placement, index, count in dimensions
        if count > 1 and hasattr(placement, "dim")
    ]


def wrap_like(local: Tensor, template: DTensor, shape: tuple[int, ...]) -> DTensor:
    """Returns a contiguous DTensor of global `shape` with the mesh and placements of `template`."""
    from torch.distributed.tensor import DTensor

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        local, template.device_mesh, template.placements, shape=torch.Size(shape), stride=stride
    )


def _create_mesh(group: dist.ProcessGroup, device: torch.device) -> dist.DeviceMesh:
    device_type = device.type
    if device_type in ("cpu", "meta"):  # A module is often built there, and moved to the backend's device.
        supported = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        device_type = "cpu" if "cpu" in supported else supported[0]
    return dist.DeviceMesh.from_group(group, device_type, mesh_dim_names=("ep",))
