"""The transport over a `torch.distributed` group of any backend. Importing it imports PyTorch."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ...._communicator import Communicator
from ..._indexing import concatenate_ranges
from ..._records import Integers
from ..operands import Array
from .base import PendingMessages, Ranges, Transport
from .communicator import CommunicatorTransport

_BYTE = np.dtype(np.uint8)

# The first round of a message exchange sends each peer a slot of fixed size: two int64 (the message's length,
# and the sender's longest message), then the message if all of the sender's fit.
_SLOT_HEADER_BYTES = 16
_MAX_SLOT_BYTES = 4096
_MAX_FIRST_ROUND_BYTES = 64 * 1024


class _PendingBytes(NamedTuple):
    work: dist.Work | None
    buffer: Array

    def wait(self) -> Array:
        if self.work is not None:
            self.work.wait()
        return self.buffer

    def is_completed(self) -> bool:
        return self.work is None or self.work.is_completed()


class ProcessGroupTransport(Transport):
    """Sends bytes, so any dtype works, and stages them on a device that the backend supports."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group
        self._device_types = _get_device_types(group)
        slot_bytes = min(_MAX_SLOT_BYTES, _MAX_FIRST_ROUND_BYTES // self.size // 8 * 8)
        self._slot_bytes = max(slot_bytes, _SLOT_HEADER_BYTES)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self.buffer_cache.allocate(dtype, shape)

    def exchange_messages(self, buffer: Array, counts: list[int]) -> Array:
        return self._exchange_messages(buffer, counts, async_op=False).buffer

    def start_message_exchange(self, buffer: Array, counts: list[int]) -> PendingMessages:
        """Blocks for the first round: a later one could not be ordered with the group's other calls."""
        return self._exchange_messages(buffer, counts, async_op=True)

    def exchange_ranges(self, source: Array, sent: Ranges, target: Array, received: Ranges) -> None:
        """`all_to_all_single` has no displacements, so the rows are packed, which also makes it one call."""
        row_bytes = source.itemsize * source.shape[1]
        send_counts, recv_counts = ((side.counts.sum(0) * row_bytes).tolist() for side in (sent, received))
        packed = source.take(_get_rows_by_peer(sent), axis=0).reshape(-1).view(_BYTE)
        rows = self._exchange_bytes(packed, send_counts, recv_counts).buffer.view(target.dtype)
        target[_get_rows_by_peer(received)] = rows.reshape(-1, target.shape[1])

    def exchange_tensor_rows(self, rows: Any, send_counts: list[int], recv_counts: list[int]) -> Any:
        sent = rows.view(torch.uint8)
        received = sent.new_empty((sum(recv_counts), sent.shape[1]))
        self._run_all_to_all(received, sent, recv_counts, send_counts)
        return received.view(rows.dtype)

    def abort(self, error: BaseException) -> None:
        """Does nothing: the peers fail when this process exits, or at the group's timeout."""

    def _exchange_messages(self, buffer: Array, counts: list[int], async_op: bool) -> _PendingBytes:
        slots = np.zeros((self.size, self._slot_bytes), _BYTE)
        capacity, longest = self._slot_bytes - _SLOT_HEADER_BYTES, max(counts)
        slots.view(np.int64)[:, :2] = [(count, longest) for count in counts]
        if longest <= capacity:
            end = 0
            for payload, count in zip(slots[:, _SLOT_HEADER_BYTES:], counts, strict=True):
                payload[:count] = buffer[end : (end := end + count)]
        slot_counts = [self._slot_bytes] * self.size
        slots = self._exchange_bytes(slots.reshape(-1), slot_counts, slot_counts).buffer.reshape(slots.shape)
        recv_counts, longest_by_rank = slots.view(np.int64)[:, :2].T.tolist()
        if max(longest_by_rank) > capacity:
            return self._exchange_bytes(buffer, counts, recv_counts, async_op)
        payloads = zip(slots[:, _SLOT_HEADER_BYTES:], recv_counts, strict=True)
        return _PendingBytes(None, np.concatenate([payload[:count] for payload, count in payloads]))

    def _exchange_bytes(
        self, buffer: Array, send_counts: list[int], recv_counts: list[int], async_op: bool = False
    ) -> _PendingBytes:
        out = self.allocate((sum(recv_counts),), _BYTE)
        tensors = torch.from_numpy(out), torch.from_numpy(buffer)
        return _PendingBytes(self._run_all_to_all(*tensors, recv_counts, send_counts, async_op), out)

    def _run_all_to_all(
        self,
        out: torch.Tensor,
        sent: torch.Tensor,
        recv_counts: list[int],
        send_counts: list[int],
        async_op: bool = False,
    ) -> dist.Work | None:
        if sent.device.type in self._device_types:
            work: dist.Work | None = dist.all_to_all_single(
                out, sent, recv_counts, send_counts, self._group, async_op
            )
            return work
        staged = sent.to("cpu" if "cpu" in self._device_types else self._device_types[0])
        staged_out = staged.new_empty(out.shape)
        dist.all_to_all_single(staged_out, staged, recv_counts, send_counts, self._group)
        out.copy_(staged_out)
        return None


class AivGroupTransport(CommunicatorTransport):
    """A group of our backend on one host. Its communicator handles only host memory."""

    def __init__(self, group: dist.ProcessGroup, comm: Communicator) -> None:
        super().__init__(comm)
        self._group_transport = ProcessGroupTransport(group)

    def exchange_tensor_rows(self, rows: Any, send_counts: list[int], recv_counts: list[int]) -> Any:
        return self._group_transport.exchange_tensor_rows(rows, send_counts, recv_counts)


def _get_device_types(group: dist.ProcessGroup) -> list[str]:
    try:
        config = dist.get_backend_config(group)
    except (TypeError, ValueError, AssertionError):  # The group was constructed without `new_group`.
        return ["cpu"]
    return [entry.partition(":")[0] for entry in config.split(",") if ":" in entry] or ["cpu"]


def _get_rows_by_peer(side: Ranges) -> Integers:
    starts = side.displs.T.ravel()
    return concatenate_ranges(starts, starts + side.counts.T.ravel())
