"""The interface of a transport."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...._native.moe import BufferCache
from ..._records import Integers
from ..operands import Array


class Ranges(NamedTuple):
    """Row ranges for a sequence of all-to-all calls. Both arrays have the shape [call, peer]."""

    counts: Integers
    displs: Integers


class PendingMessages(Protocol):
    def wait(self) -> Array: ...

    def is_completed(self) -> bool: ...


class Transport(ABC):
    """One rank's end of a group.

    Attributes:
        buffer_cache: The process's cache of private row buffers, which exists while a transport does.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.buffer_cache = BufferCache.get_shared()

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Returns an uninitialized array that `exchange_ranges` can send or receive with few copies."""

    @abstractmethod
    def exchange_messages(self, buffer: Array, counts: list[int]) -> Array:
        """Sends `counts[peer]` bytes of `buffer` to each peer, and returns all that the peers sent."""

    @abstractmethod
    def start_message_exchange(self, buffer: Array, counts: list[int]) -> PendingMessages:
        """Starts `exchange_messages`, in order with the group's other calls."""

    @abstractmethod
    def exchange_ranges(self, source: Array, sent: Ranges, target: Array, received: Ranges) -> None:
        """Has the effect of one `all_to_all_v` for each call in the ranges."""

    @abstractmethod
    def exchange_tensor_rows(self, rows: Any, send_counts: list[int], recv_counts: list[int]) -> Any:
        """Runs `all_to_all_v` on a contiguous NPU tensor."""

    @abstractmethod
    def abort(self, error: BaseException) -> None:
        """Tells the peers, if the group supports that, that this rank will not finish its call."""
