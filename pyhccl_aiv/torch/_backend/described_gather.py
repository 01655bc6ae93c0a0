"""An all-gather of byte payloads of any length. The transport sees only bytes, so each rank's payload follows
the descriptor of its call."""

import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._core.call_descriptor import DESCRIPTOR_BYTES, CallDescriptor, find_mismatch
from ...errors import MismatchError
from .buffers import CPU, view_as_bytes
from .transport import Step, Transport

_PAYLOAD_LENGTH = struct.Struct("q")
_HEADER_BYTES = DESCRIPTOR_BYTES + _PAYLOAD_LENGTH.size


def plan_described_gather(
    transport: Transport,
    rank: int,
    descriptor: CallDescriptor,
    buffers: Sequence[Tensor],
    handle_payloads: Callable[[list[Tensor]], object],
) -> Step:
    """Sends the bytes of `buffers`, and passes an aligned CPU copy of each rank's to `handle_payloads`.

    The step raises `MismatchError` if the descriptors differ.
    """
    payload = [view_as_bytes(buffer.to(CPU)) for buffer in buffers]
    header = descriptor.to_bytes() + _PAYLOAD_LENGTH.pack(sum(map(len, payload)))
    message = torch.cat([torch.frombuffer(bytearray(header), dtype=torch.uint8), *payload])

    def handle_result(gathered: Tensor) -> None:
        handle_payloads(_split_messages(gathered, rank))

    return Step(transport.all_gather_v, (message, None), None, handle_result)


def _split_messages(gathered: Tensor, rank: int) -> list[Tensor]:
    descriptors, payloads, offset = [], [], 0
    while offset < len(gathered):
        header = gathered[offset : offset + _HEADER_BYTES].numpy().tobytes()
        (payload_bytes,) = _PAYLOAD_LENGTH.unpack_from(header, DESCRIPTOR_BYTES)
        offset += _HEADER_BYTES + payload_bytes
        descriptors.append(header[:DESCRIPTOR_BYTES])
        payloads.append(gathered[offset - payload_bytes : offset].clone())
    if mismatch := find_mismatch(descriptors):
        raise MismatchError(f"rank {rank} of {len(descriptors)}: {mismatch}")
    return payloads
