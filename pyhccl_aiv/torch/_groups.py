"""The kinds of group that `MoEExperts` and the differentiable collectives accept."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

import torch.distributed as dist

from .._communicator import Communicator
from .._native import communicator as _native

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

type Group = Communicator | dist.ProcessGroup | dist.DeviceMesh | None


def resolve_group(group: Group) -> Communicator | dist.ProcessGroup:
    """Returns the group of a 1-D mesh, and for None PyTorch's default group, or else that of `init`."""
    resolved: object = group
    if isinstance(group, dist.DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group must be a 1-D mesh, such as mesh['ep'], but has the shape {list(group.shape)}"
            )
        resolved = group.get_group()
    elif group is None:
        resolved = dist.group.WORLD if dist.is_initialized() else _native.get_default()
    if resolved is None:
        raise RuntimeError("there is no default group: call dist.init_process_group or pyhccl_aiv.init first")
    if not isinstance(resolved, Communicator | dist.ProcessGroup):
        raise TypeError(
            f"group must be a Communicator, or a ProcessGroup or DeviceMesh with this rank, not {group!r}"
        )
    return resolved


def is_dtensor(value: object) -> TypeGuard[DTensor]:
    """As `isinstance`, without the slow import of a module that is already loaded if `value` is a DTensor."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)
