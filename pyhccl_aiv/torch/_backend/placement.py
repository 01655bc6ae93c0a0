"""Assigns each rank of a process group to a communicator and to a device of the mock runtime."""

import dataclasses
import os
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch.distributed as dist

from ..._communicator import Communicator, Options
from ..._communicator.options import Placement
from ..._core.devices import MAX_RANKS, parse_device

_placements: weakref.WeakKeyDictionary[Communicator, Placement] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_placements.clear)


class RankLocation(NamedTuple):
    host: str
    placement: Placement | None
    """None if the process is free to emulate any device."""


def record_placement(communicator: Communicator, placement: Placement) -> None:
    _placements[communicator] = placement


def get_process_placement(options: Options) -> Placement | None:
    """A process emulates one device type and one server at a time, whichever groups it is in."""
    for communicator, placement in list(_placements.items()):
        if not communicator.closed:
            return placement
    if not dist.is_initialized():
        return None
    rank, size = dist.get_rank() % MAX_RANKS, min(dist.get_world_size(), MAX_RANKS)
    return options.get_placement(rank, size, rank)


def partition_ranks(locations: Sequence[RankLocation], options: Options) -> list[dict[int, Placement]]:
    """Returns the ranks of each communicator, in ascending order, with their placements.

    Each host normally has one communicator. Ranks of separately launched jobs may request the same device,
    and then get another. If none is free, or their device types differ, they form a further communicator.
    """
    host_ranks: dict[str, list[int]] = {}
    for rank, location in enumerate(locations):
        host_ranks.setdefault(location.host, []).append(rank)
    partitions = []
    for ranks in host_ranks.values():
        options.validate_size(len(ranks))
        host_partitions: list[dict[int, Placement]] = []
        for index, rank in enumerate(ranks):
            requested = locations[rank].placement or options.get_placement(index, len(ranks), index)
            for partition in host_partitions:
                if placement := _find_free_device(requested, list(partition.values())):
                    partition[rank] = placement
                    break
            else:
                host_partitions.append({rank: requested})
        partitions += host_partitions
    return partitions


def _find_free_device(requested: Placement, occupied: list[Placement]) -> Placement | None:
    if requested.device is None or requested.device != occupied[0].device:
        return None
    used_indices = {placement.device_index for placement in occupied if placement.server == requested.server}
    candidates = [requested.device_index, *range(parse_device(requested.device).ranks_per_server)]
    index = next((index for index in candidates if index not in used_indices), None)
    return None if index is None else dataclasses.replace(requested, device_index=index)
