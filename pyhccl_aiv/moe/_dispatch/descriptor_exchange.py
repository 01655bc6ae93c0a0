"""Runs a call as one exchange of messages, each of which starts with the sender's call descriptor.

Every rank receives the descriptors of all ranks, so either all proceed or all raise, and the group stays
usable. A rank that rejects its arguments sends the error in place of its descriptor.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from ..._core.call_descriptor import describe_call, describe_rejection, find_mismatch
from ..._native.moe import pack_all_gather, read_call_identities, unpack_all_gather
from .._records import Integers
from .operands import Array
from .transport import Transport
from .work import DispatchWork

type Messages = tuple[Array, list[int]]
"""The messages for all ranks in one buffer, and the length of each in bytes."""


class Call[Result](ABC):
    """One rank's part of a collective MoE call.

    Attributes:
        operation: The name in error messages.
        handle_name: What error messages call the earlier call that this one refers to.
        communicates_in_unpack: Whether `unpack` makes collective calls. It then cannot be deferred.
    """

    operation: str
    handle_name = "handle"
    communicates_in_unpack = False

    @abstractmethod
    def pack(self) -> Messages:
        """Validates the arguments and builds the messages."""

    @abstractmethod
    def unpack(self, received: Array) -> Result | None:
        """Returns the result, or None if the descriptors or handles in `received` differ."""


class AllGatherCall[Operands](Call[tuple[int, Integers, Operands]]):
    """Compares descriptors and gathers a vector of counts, ahead of work that communicates by itself.

    `validate` returns this rank's descriptor, counts and validated operands. The result is the call's
    sequence number, the counts by rank, and those operands.
    """

    def __init__(
        self,
        operation: str,
        handle_name: str,
        handle_id: int,
        size: int,
        validate: Callable[[], tuple[bytes, Integers, Operands]],
    ) -> None:
        self.operation, self.handle_name = operation, handle_name
        self._handle_id, self._size, self._validate = handle_id, size, validate

    def pack(self) -> Messages:
        descriptor, counts, self._operands = self._validate()
        self._contents = descriptor, self._handle_id, counts, self._size
        return pack_all_gather(*self._contents)

    def unpack(self, received: Array) -> tuple[int, Integers, Operands] | None:
        gathered = unpack_all_gather(received, *self._contents)
        return gathered and (*gathered, self._operands)


def encode_descriptor(operation: str, **fields: object) -> bytes:
    return describe_call(operation, **fields).to_bytes().rstrip(b"\0")


def run_call[Result](transport: Transport, call: Call[Result]) -> Result:
    received = transport.exchange_messages(*_pack_call(transport, call, False))
    return _unpack_call(transport, call, received)


def start_call[Result](transport: Transport, call: Call[Result]) -> DispatchWork[Result]:
    pending = transport.start_message_exchange(*_pack_call(transport, call, True))
    work = DispatchWork(pending, lambda received: _unpack_call(transport, call, received))
    if call.communicates_in_unpack:
        work._finish()
    return work


def _pack_call(transport: Transport, call: Call[object], async_op: bool) -> Messages:
    try:
        return call.pack()
    except Exception as error:
        rejection = describe_rejection(f"{type(error).__name__}: {error}").to_bytes()
        messages = pack_all_gather(rejection, 0, np.empty(0), transport.size)
        (transport.start_message_exchange if async_op else transport.exchange_messages)(*messages)
        if type(error) in (TypeError, ValueError):
            error.args = (f"rank {transport.rank}: {call.operation}: {error}",)
        raise


def _unpack_call[Result](transport: Transport, call: Call[Result], received: Array) -> Result:
    result = call.unpack(received)
    if result is not None:
        return result
    descriptors, handle_ids = zip(*read_call_identities(received, transport.size), strict=True)
    handles = [f"(from call {handle_id})" if handle_id else None for handle_id in handle_ids]
    raise ValueError(
        find_mismatch(descriptors)
        or find_mismatch([encode_descriptor(call.operation, **{call.handle_name: each}) for each in handles])
        or f"a message of {call.operation} does not have the length that its descriptor implies"
    )
