"""Messages of any size from many processes to one, over a socket pair that only they hold.

Each message is pickled into a memory file of its own, and only the descriptor crosses the socket. So messages
never interleave, a killed sender leaves no partial message, and an array is copied once on each side.
"""

import pickle
import socket
from collections.abc import Callable, Iterator
from typing import IO, Any

from .._native.communicator import create_memory_file

_SENDER_BYTES = 4


def open_channel() -> tuple[socket.socket, socket.socket]:
    """Returns the reading end, which never blocks, and the writing end."""
    reader, writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    reader.setblocking(False)
    writer.setblocking(True)
    return reader, writer


def open_memory_file() -> IO[bytes]:
    return open(create_memory_file("pyhccl_aiv-message"), "w+b")


def send_descriptor(writer: socket.socket, sender: int, descriptor: int) -> None:
    socket.send_fds(writer, [sender.to_bytes(_SENDER_BYTES, "little", signed=True)], [descriptor])


def receive_descriptors(reader: socket.socket) -> Iterator[tuple[int, int]]:
    """Yields the sender and the file descriptor, which the caller must close, of each queued message."""
    while True:
        try:
            sender, descriptors, _, _ = socket.recv_fds(reader, _SENDER_BYTES, 1)
        except BlockingIOError:
            return
        if not sender:
            return
        if not descriptors:
            raise OSError("no file descriptor is free for a rank's message. Raise `ulimit -n`.")
        yield int.from_bytes(sender, "little", signed=True), descriptors[0]


def send_message(
    writer: socket.socket, sender: int, value: object, dump: Callable[[Any, IO[bytes]], object] = pickle.dump
) -> None:
    with open_memory_file() as file:
        dump(value, file)
        file.seek(0)
        send_descriptor(writer, sender, file.fileno())


def receive_messages(reader: socket.socket) -> Iterator[tuple[int, Any]]:
    """Yields the sender and the value of each queued message."""
    for sender, descriptor in receive_descriptors(reader):
        with open(descriptor, "rb") as file:
            yield sender, pickle.load(file)
