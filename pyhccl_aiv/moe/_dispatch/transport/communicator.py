"""The transport over a `Communicator`."""

from typing import Any

import numpy as np

from ...._communicator import Communicator
from ..operands import Array
from .base import PendingMessages, Ranges, Transport


class CommunicatorTransport(Transport):
    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.size)
        self._comm = comm

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self._comm.empty(shape, dtype)

    def exchange_messages(self, buffer: Array, counts: list[int]) -> Array:
        return self._comm.all_to_all_v(buffer, counts)

    def start_message_exchange(self, buffer: Array, counts: list[int]) -> PendingMessages:
        return self._comm.all_to_all_v(buffer, counts, async_op=True)

    def exchange_ranges(self, source: Array, sent: Ranges, target: Array, received: Ranges) -> None:
        for send_counts, send_displs, recv_counts, recv_displs in zip(*sent, *received, strict=True):
            self._comm.all_to_all_v(
                source, send_counts, recv_counts, out=target, send_displs=send_displs, recv_displs=recv_displs
            )

    def exchange_tensor_rows(self, rows: Any, send_counts: list[int], recv_counts: list[int]) -> Any:
        return self._comm.all_to_all_v(rows, send_counts, recv_counts)

    def abort(self, error: BaseException) -> None:
        self._comm.abort(f"{type(error).__name__}: {error}")
