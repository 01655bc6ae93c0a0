"""Shares the control block of a new communicator among the ranks of one host.

The host's first rank, the root, listens on an abstract Unix socket, which leaves no file. The other ranks are
its clients:

    client -> root    HELLO: its index, the number of ranks and its timeout
    root -> client    MEMORY, with the memfd attached
    client -> root    READY, once it has opened the ControlBlock, through which peers can detect its exit
    root -> client    GO, once all are ready; or at any time an error, which the client raises too

Any user can list abstract sockets and connect to them. So the address is a hash that does not reveal the next
one, and each side checks the other's user id before it reads a byte. Nothing here is pickled.
"""

from __future__ import annotations

import hashlib
import os
import selectors
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from .._native.communicator import create_memory_file
from ..errors import CollectiveTimeout, HcclError, MismatchError, PeerLostError
from .waiting import POLL_SECONDS, create_join_timeout, format_ranks, poll_with_backoff

if TYPE_CHECKING:
    from .._communicator import ControlBlock

_HELLO = struct.Struct("iidd")  # index, count, timeout, remaining seconds
_MEMORY, _READY, _GO = b"M", b"R", b"G"
# An error is sent as an index into this, and then its message.
_ERROR_TYPES = (HcclError, MismatchError, PeerLostError, CollectiveTimeout)
_MAX_MESSAGE_BYTES = 4096
_CREDENTIALS = struct.Struct("iII")  # struct ucred
# How long past its deadline a client waits for the root's error, which names the missing ranks.
_ROOT_REPLY_SECONDS = 1.0


def get_host_identity() -> str:
    """Returns a string that identifies this process's kernel, network namespace and PID namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return " ".join([boot, os.readlink("/proc/self/ns/net"), os.readlink("/proc/self/ns/pid")])


def create_token() -> str:
    """Returns a name that no other job has or can guess."""
    return os.urandom(16).hex()


def get_socket_address(name: str) -> str:
    return "\0pyhccl_aiv-" + hashlib.sha256(name.encode()).hexdigest()[:32]


def exchange_control_block(
    name: str,
    rank: int,
    host_ranks: Sequence[int],
    timeout: float,
    has_exited: Callable[[int], bool] = lambda rank: False,
) -> ControlBlock:
    """Returns this rank's ControlBlock once each of `host_ranks` has made the same call and has its own.

    `name` is secret and used once, such as a token and a serial number. The exit of a rank that has
    connected is always detected; `has_exited(rank)` detects that of the others.
    """
    rendezvous = _Rendezvous(
        get_socket_address(name), host_ranks, timeout, time.monotonic() + timeout, has_exited
    )
    index = host_ranks.index(rank)
    with ExitStack() as on_failure:
        try:
            if index:
                control_block = _run_client(rendezvous, index, on_failure)
            else:
                control_block = _run_root(rendezvous, on_failure)
        except _ERROR_TYPES as error:
            error.args = (f"rank {rank}: {error}",)
            raise
        on_failure.pop_all()
    return control_block


@dataclass
class _Rendezvous:
    address: str
    ranks: Sequence[int]
    timeout: float
    deadline: float
    has_exited: Callable[[int], bool]

    def get_remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()

    def check_alive(self, ranks: Sequence[int]) -> None:
        if exited := [rank for rank in ranks if self.has_exited(rank)]:
            raise PeerLostError(f"{format_ranks(exited)} exited without joining. Every rank must join.")


def _create_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_same_user(peer: socket.socket) -> bool:
    _, uid, _ = _CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(uid == os.geteuid())


def _create_peer_lost_error(rank: int) -> PeerLostError:
    return PeerLostError(f"rank {rank} exited or aborted while the ranks were joining.")


def _open_control_block(
    memory: int, index: int, rendezvous: _Rendezvous, on_failure: ExitStack
) -> ControlBlock:
    from .._communicator import ControlBlock

    control_block = ControlBlock(memory, index, len(rendezvous.ranks))
    on_failure.callback(control_block.close)
    return control_block


def _run_root(rendezvous: _Rendezvous, on_failure: ExitStack) -> ControlBlock:
    memory = create_memory_file("pyhccl_aiv-control-block")
    control_block = _open_control_block(memory, 0, rendezvous, on_failure)
    if len(rendezvous.ranks) > 1:
        _Root(rendezvous, memory).run()
    return control_block


class _Root:
    def __init__(self, rendezvous: _Rendezvous, memory: int) -> None:
        self._rendezvous, self._memory = rendezvous, memory
        self._clients: dict[socket.socket, int] = {}
        self._pending_ranks = set(rendezvous.ranks[1:])

    def run(self) -> None:
        with ExitStack() as sockets:
            try:
                self._handle_clients(sockets)
            except _ERROR_TYPES as error:
                self._broadcast_message(bytes([_ERROR_TYPES.index(type(error))]) + str(error).encode())
                raise
            self._broadcast_message(_GO)

    def _handle_clients(self, sockets: ExitStack) -> None:
        rendezvous = self._rendezvous
        with _create_socket() as listener, selectors.DefaultSelector() as selector:
            try:
                listener.bind(rendezvous.address)
            except OSError as error:
                raise HcclError(
                    f"another process has bound this job's rendezvous address: {error}"
                ) from error
            listener.listen(len(rendezvous.ranks))
            selector.register(listener, selectors.EVENT_READ, listener)
            while self._pending_ranks:
                for key, _ in selector.select(min(POLL_SECONDS, rendezvous.get_remaining_seconds())):
                    if key.data is listener:
                        peer, _ = listener.accept()
                        if _is_same_user(peer):
                            selector.register(sockets.enter_context(peer), selectors.EVENT_READ, peer)
                        else:
                            peer.close()
                    elif key.data in self._clients:
                        self._receive_ready(key.data)
                    elif not self._accept_client(key.data):
                        selector.unregister(key.data)
                        key.data.close()
                rendezvous.check_alive(list(self._pending_ranks))
                if self._pending_ranks and rendezvous.get_remaining_seconds() <= 0:
                    raise create_join_timeout(format_ranks(self._pending_ranks), rendezvous.timeout)

    def _accept_client(self, peer: socket.socket) -> bool:
        """Answers a HELLO. Returns False if the peer sent something else, and so is not a rank."""
        rendezvous = self._rendezvous
        hello = peer.recv(_MAX_MESSAGE_BYTES)
        if len(hello) != _HELLO.size:
            return False
        index, count, timeout, remaining_seconds = _HELLO.unpack(hello)
        used_indices = {0, *self._clients.values()}
        self._clients[peer] = index
        if count != len(rendezvous.ranks) or not 0 <= index < count:
            raise MismatchError(
                f"rank {rendezvous.ranks[0]} expects {len(rendezvous.ranks)} ranks on this host, "
                f"but another expects {count}. Give every rank the same job size."
            )
        if index in used_indices:
            raise MismatchError(f"two processes have rank {rendezvous.ranks[index]}.")
        if remaining_seconds < rendezvous.get_remaining_seconds():
            rendezvous.timeout, rendezvous.deadline = timeout, time.monotonic() + remaining_seconds
        with suppress(ConnectionError):  # The next read detects it.
            socket.send_fds(peer, [_MEMORY], [self._memory])
        return True

    def _receive_ready(self, client: socket.socket) -> None:
        rank = self._rendezvous.ranks[self._clients[client]]
        with suppress(ConnectionError):
            if client.recv(_MAX_MESSAGE_BYTES) == _READY:
                self._pending_ranks.discard(rank)
                return
        raise _create_peer_lost_error(rank)

    def _broadcast_message(self, message: bytes) -> None:
        for client in self._clients:
            with suppress(ConnectionError):
                client.send(message)


def _run_client(rendezvous: _Rendezvous, index: int, on_failure: ExitStack) -> ControlBlock:
    with _create_socket() as root:
        _connect_to_root(rendezvous, root)
        _send_message(
            root,
            _HELLO.pack(index, len(rendezvous.ranks), rendezvous.timeout, rendezvous.get_remaining_seconds()),
        )
        descriptors = _receive_message(rendezvous, root, _MEMORY)
        if not descriptors:
            raise HcclError("no file descriptor is free for the shared memory. Raise `ulimit -n`.")
        os.set_inheritable(descriptors[0], False)
        control_block = _open_control_block(descriptors[0], index, rendezvous, on_failure)
        _send_message(root, _READY)
        _receive_message(rendezvous, root, _GO)
    return control_block


def _connect_to_root(rendezvous: _Rendezvous, root: socket.socket) -> None:
    root.setblocking(False)
    for _ in poll_with_backoff(rendezvous.get_remaining_seconds()):
        if root.connect_ex(rendezvous.address) == 0:
            if not _is_same_user(root):
                raise HcclError(
                    f"another user's process has bound the address of rank {rendezvous.ranks[0]}."
                )
            return
        rendezvous.check_alive(rendezvous.ranks)
    raise create_join_timeout(f"rank {rendezvous.ranks[0]}", rendezvous.timeout)


def _send_message(root: socket.socket, message: bytes) -> None:
    with suppress(ConnectionError):  # The root's last message may hold its error.
        root.send(message)


def _receive_message(rendezvous: _Rendezvous, root: socket.socket, expected: bytes) -> list[int]:
    """Waits for one message and returns the descriptors that came with it."""
    root.settimeout(POLL_SECONDS)
    while rendezvous.get_remaining_seconds() > -_ROOT_REPLY_SECONDS:
        try:
            message, descriptors, _, _ = socket.recv_fds(root, _MAX_MESSAGE_BYTES, 1)
        except (TimeoutError, ConnectionResetError):  # A reset is reported ahead of messages still queued.
            continue
        if message == expected:
            return descriptors
        if not message:
            rendezvous.check_alive(rendezvous.ranks[1:])  # That would be why the root aborted.
            raise _create_peer_lost_error(rendezvous.ranks[0])
        raise _ERROR_TYPES[message[0]](message[1:].decode())
    raise create_join_timeout(f"rank {rendezvous.ranks[0]}", rendezvous.timeout)
