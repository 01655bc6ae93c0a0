"""Finds a rank's group in a split, and creates a control block for the group's ranks on each host."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._native import communicator as _native
from .._native.communicator import HANDSHAKE_ROUNDS, ControlBlock, create_memory_file
from ..errors import PeerLostError

type Gather = Callable[[bytes], list[bytes]]


@dataclass(frozen=True)
class Group:
    """One rank's view of the ranks that form a communicator."""

    control_block: ControlBlock
    rank: int
    size: int
    host_ranks: Sequence[int]
    """The ranks on this host, in the order of the control block's slots."""
    gather_across_hosts: Gather | None
    """An all-gather over the group for the handshake, if the group spans hosts."""


class _Request(NamedTuple):
    """A rank's arguments to `split`, and the memory file that it offers as a control block."""

    has_color: int
    color: int
    key: int
    pid: int
    fd: int


@contextlib.contextmanager
def find_group(
    comm: _native.Collectives, abort: Callable[[str], None], parent: Group, color: int | None, key: int
) -> Iterator[Group | None]:
    """Yields this rank's group, which must connect inside the block. `comm` and `abort` are the parent's."""
    with _abort_on_os_error(abort), contextlib.ExitStack() as cleanup:
        # Each rank offers a file, so that one exchange both forms the groups and names their control blocks.
        local_fd = create_memory_file("pyhccl_aiv-control-block")
        unused_files = cleanup.enter_context(contextlib.ExitStack())
        unused_files.callback(os.close, local_fd)
        request = _Request(color is not None, color or 0, key, os.getpid(), local_fd)
        requests = [_Request(*row) for row in comm._gather_for_split(np.array([request], np.int64)).tolist()]

        members = [rank for rank, other in enumerate(requests) if other.has_color and other.color == color]
        members.sort(key=lambda rank: requests[rank].key)
        host_members = [rank for rank in members if rank in parent.host_ranks]
        if host_members:
            owner = host_members[0]
            if owner == parent.rank:
                unused_files.pop_all()
                fd = local_fd
            else:
                fd = _open_peer_file(abort, parent, owner, requests[owner])
            control_block = ControlBlock(fd, host_members.index(parent.rank), len(host_members))
            cleanup.callback(control_block.close)
        comm._gather_for_split(np.zeros(1, np.int64))  # A barrier: every rank has opened its file.

        # Across hosts the handshake runs over the parent, so all of the parent's ranks take part in it.
        gather = _create_gather(comm, members) if len(parent.host_ranks) < parent.size else None
        if gather and len(host_members) == len(members):
            for _ in range(HANDSHAKE_ROUNDS):
                gather(b"")
            gather = None
        if not members:
            yield None
        else:
            host_ranks = [members.index(rank) for rank in host_members]
            yield Group(control_block, members.index(parent.rank), len(members), host_ranks, gather)


def _open_peer_file(abort: Callable[[str], None], parent: Group, owner: int, request: _Request) -> int:
    try:
        return os.open(f"/proc/{request.pid}/fd/{request.fd}", os.O_RDWR | os.O_CLOEXEC)
    except (FileNotFoundError, ProcessLookupError, PermissionError) as error:  # A zombie gives the last.
        cause = f"rank {owner} has died, or this rank cannot open its file descriptors: {error}"
        abort(f"split failed: {cause}")
        raise PeerLostError(f"rank {parent.rank} of {parent.size}: split: {cause}") from None


def _create_gather(comm: _native.Collectives, members: list[int]) -> Gather:
    def gather(message: bytes) -> list[bytes]:
        lengths = comm._gather_for_split(np.array([len(message)], np.int64))
        joined = comm.all_gather_v(np.frombuffer(message, np.uint8), lengths)
        messages = np.split(joined, np.cumsum(lengths)[:-1])
        return [messages[rank].tobytes() for rank in members]

    return gather


@contextlib.contextmanager
def _abort_on_os_error(abort: Callable[[str], None]) -> Iterator[None]:
    """A rank that fails between the parent's calls must not leave its peers blocked in the next one."""
    try:
        yield
    except OSError as error:
        abort(f"split failed: {error}")
        raise
