"""Conversions of saved expert tensors, which reject whatever would lose experts or mix them."""

from __future__ import annotations

import zlib
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._groups import is_dtensor
from .sharding import ExpertSharding, get_splits, wrap_like


class RankLocalTensor(nn.Parameter):
    """A state dict entry with one rank's experts, which a distributed checkpoint would take for a replica.

    It derives from `Parameter` so that operations on it return plain tensors. It also pickles as one.
    """

    def __init__(self, data: Tensor, requires_grad: bool) -> None:
        # An instance attribute, which `async_save` copies to the plain tensor that it stages.
        self.__create_write_items__ = _reject_distributed_checkpoint

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _reject_distributed_checkpoint(name: str, value: Any) -> NoReturn:
    raise RuntimeError(
        f"torch.distributed.checkpoint would save only one rank's {name}, which is not a DTensor: create "
        "MoEExperts on a process group or device mesh, or torch.save the state_dict() of each rank"
    )


def convert_saved_tensor(name: str, saved: Tensor, parameter: Tensor, sharding: ExpertSharding) -> Tensor:
    """Gives `saved` the layout of `parameter`. It holds all experts, or those of this rank, or is a DTensor.

    Raises:
        ValueError: If `saved` holds another rank's shard, or another number of experts.
    """
    if is_dtensor(saved):
        # Before any operator, whose result may carry an equal mesh that has this rank's coordinates.
        splits, shape = get_splits(saved), tuple(saved.shape)
        saved = saved.to_local().detach()
        if shape[0] != sharding.num_experts:
            raise ValueError(f"{name} has {shape[0]} experts, but num_experts is {sharding.num_experts}")
        if is_dtensor(parameter) and splits == get_splits(parameter):
            return wrap_like(saved, parameter, shape)
        if splits and splits != sharding.splits:
            shards = " and ".join(f"shard {split.chunk_index} of {split.chunk_count}" for split in splits)
            raise ValueError(
                f"{name} is a DTensor that holds only {shards}, but this is rank {sharding.rank} of "
                f"{sharding.size} with another shard: save and load with torch.distributed.checkpoint, or "
                "save get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))"
            )
    if len(saved) == sharding.num_experts:
        saved = sharding.select_local(saved.detach())
    elif len(saved) != len(sharding.local_experts):
        raise ValueError(
            f"{name} has {len(saved)} experts: expected all {sharding.num_experts}, "
            f"or the {len(sharding.local_experts)} of this rank"
        )
    return sharding.distribute_like(saved, parameter)


def validate_distinct_shards(local: Tensor, sharding: ExpertSharding) -> None:
    """Raises RuntimeError on all ranks if two have loaded the same plain shard. Every rank must call it.

    A plain shard does not record its rank, so this is the only sign of a checkpoint that one rank wrote.
    """
    experts = local.detach().cpu().contiguous().view(torch.uint8)
    checksums = torch.tensor([zlib.crc32(expert.clone().numpy()) for expert in experts], device=local.device)
    shards = sharding.all_gather(checksums).view(sharding.size, -1).tolist()
    for rank, shard in enumerate(shards):
        is_upcycled = len(shard) > 1 and len(set(shard)) == 1  # Each expert is a copy of one dense layer.
        if shard in shards[:rank] and not is_upcycled:
            raise RuntimeError(
                f"ranks {shards.index(shard)} and {rank} have loaded the same experts, so the state dict was "
                "saved by one rank only: load each rank's own state dict, or one with all "
                f"{sharding.num_experts} experts"
            )
