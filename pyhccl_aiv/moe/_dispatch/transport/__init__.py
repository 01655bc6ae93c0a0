"""The operations that MoE calls need from a group of ranks."""

import sys
from typing import Any

from ...._communicator import Communicator
from .base import PendingMessages, Ranges, Transport
from .communicator import CommunicatorTransport

__all__ = ["PendingMessages", "Ranges", "Transport", "create_transport"]


def create_transport(group: Any) -> Transport:
    """Wraps a `Communicator` or a process group, preferring the communicator of a group that has one."""
    if isinstance(group, Transport):
        return group
    if isinstance(group, Communicator):
        return CommunicatorTransport(group)
    distributed = sys.modules.get("torch.distributed")
    if distributed and isinstance(group, distributed.ProcessGroup):
        from .process_group import AivGroupTransport, ProcessGroupTransport

        communicator = getattr(group, "communicator", None)
        return (
            ProcessGroupTransport(group) if communicator is None else AivGroupTransport(group, communicator)
        )
    raise TypeError(f"comm must be a Communicator, or a ProcessGroup that holds this rank, not {group!r}")
