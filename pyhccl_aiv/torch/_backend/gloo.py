"""Gloo groups, which carry the backend's point-to-point messages and its traffic between hosts."""

import contextlib
import ctypes
import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...errors import CollectiveTimeout, HcclError, PeerLostError
from .buffers import CPU

type Gloo = Any
"""A `ProcessGroupGloo`, whose type stub lacks the collectives."""

MAX_TAG = 2**31 - 1

_live_groups: weakref.WeakSet[Gloo] = weakref.WeakSet()


def connect_gloo(store: dist.Store, prefix: str, rank: int, size: int, timeout: timedelta) -> Gloo:
    gloo = dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, timeout)
    _live_groups.add(gloo)
    return gloo


def close_connections(gloo: Gloo) -> None:
    """Makes the peers' calls fail at once. Gloo closes a connection on a timeout, but not on `abort`."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.empty(1, device=CPU)], peer, MAX_TAG).wait(timedelta(milliseconds=1))


def all_gather_integer(gloo: Gloo, value: int) -> list[int]:
    gathered = torch.empty(gloo.size(), dtype=torch.int64, device=CPU)
    gloo.all_gather_single(gathered, torch.tensor([value], device=CPU)).wait()
    return gathered.tolist()


def all_gather_bytes(gloo: Gloo, message: bytes) -> list[bytes]:
    """Returns each rank's `message`. The lengths may differ."""
    lengths = all_gather_integer(gloo, len(message))
    padded = torch.frombuffer(bytearray(message.ljust(max(lengths) + 1)), dtype=torch.uint8)
    gathered = padded.new_empty(gloo.size() * len(padded))
    gloo.all_gather_single(gathered, padded).wait()
    rows = gathered.view(gloo.size(), -1).numpy()
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def convert_gloo_error(error: RuntimeError, context: str) -> HcclError:
    error_type = CollectiveTimeout if "timed out" in str(error).lower() else PeerLostError
    return error_type(f"{context}: {error}")


def _leak_inherited_groups() -> None:
    """In a forked child, Gloo's destructor would join threads that only the parent has, and would remove the
    parent's sockets from the epoll instance that both share."""
    for gloo in list(_live_groups):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(gloo))
    _live_groups.clear()


os.register_at_fork(after_in_child=_leak_inherited_groups)
