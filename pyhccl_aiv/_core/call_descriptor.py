"""Compares the ranks' calls over any transport, with the communicator's descriptor and mismatch message."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._native import descriptor as _native

DESCRIPTOR_BYTES = _native.DESCRIPTOR_BYTES
REJECTION_FINGERPRINT = _native.REJECTION_FINGERPRINT

_CHECKSUM_MODULUS = 1 << 48  # The sum over 32,768 ranks still fits an int64.


@dataclass(frozen=True, slots=True)
class CallDescriptor:
    """What the ranks' calls must have in common. `describe_call` and `describe_rejection` create one."""

    fingerprint: int
    """An int64 that is equal for calls that match."""
    _encoded: bytes

    def to_bytes(self) -> bytes:
        """Returns the `DESCRIPTOR_BYTES` bytes for `find_mismatch`. Equal descriptors give equal bytes."""
        return self._encoded


def describe_call(operation: str, /, **fields: object) -> CallDescriptor:
    """Describes a call.

    Args:
        operation: The call's name. A message shows its first 31 bytes.
        **fields: The values that must be equal on all ranks, in the order in which to report them. A tuple
            or list of integers is compared by its entries, and any other value by its `str`.

    Returns:
        The descriptor.

    Raises:
        ValueError: If there are more than 10 fields, or a field's name has more than 23 bytes.
    """
    encoded = _native.encode_call(operation, [(name, _encode_value(value)) for name, value in fields.items()])
    return CallDescriptor(_native.get_fingerprint(encoded), encoded)


def describe_rejection(reason: str) -> CallDescriptor:
    """Describes a call that this rank rejects, so that its peers raise an error instead of blocking.

    Args:
        reason: The text that the peers' message quotes, up to 575 bytes of it.

    Returns:
        A descriptor with `REJECTION_FINGERPRINT`.
    """
    return CallDescriptor(REJECTION_FINGERPRINT, _native.encode_rejection(reason.encode(errors="replace")))


def find_mismatch(descriptors: Sequence[bytes]) -> str | None:
    """Compares all ranks' calls.

    Args:
        descriptors: Each rank's `CallDescriptor.to_bytes()`, by rank. Trailing zeros may be omitted.

    Returns:
        A message that quotes the first rejection, or else names two ranks, a field and both values. None if
        the calls match, or all were rejected.

    Raises:
        ValueError: If an entry is not a descriptor.
    """
    message = _native.find_mismatch(descriptors)
    return None if message is None else message.decode(errors="replace")


def compute_checksum(
    descriptor: CallDescriptor,
    rank: int,
    size: int,
    send_counts: Sequence[int] = (),
    recv_counts: Sequence[int] = (),
) -> int:
    """Computes this rank's term of a sum that compares the calls without gathering them.

    Args:
        descriptor: This rank's call.
        rank: This rank.
        size: The number of ranks.
        send_counts: What this rank sends to each rank, if the call has such counts.
        recv_counts: What this rank expects from each rank.

    Returns:
        A 48-bit integer. Pass the sum over all ranks to `checksums_match`.
    """
    checksum = _native.compute_checksum(descriptor.fingerprint, rank, size, send_counts, recv_counts)
    return checksum % _CHECKSUM_MODULUS


def checksums_match(total: int) -> bool:
    """Returns whether the sum of all ranks' `compute_checksum` shows equal calls and consistent counts."""
    return total % _CHECKSUM_MODULUS == 0


def find_count_mismatch(
    send_counts: Sequence[Sequence[int]], recv_counts: Sequence[Sequence[int]], unit: str = "rows"
) -> str | None:
    """Compares what each rank sends with what its peers expect.

    Args:
        send_counts: What each rank sends to each peer, indexed [rank][peer].
        recv_counts: What each rank expects from each peer, indexed [rank][peer].
        unit: The unit of the counts, for the message.

    Returns:
        A message that names the first two ranks whose counts differ, and both counts. None if all match.
    """
    return _native.find_count_mismatch(send_counts, recv_counts, unit)


def _encode_value(value: object) -> bytes | Sequence[int]:
    if isinstance(value, tuple | list) and all(type(entry) is int and abs(entry) < 2**63 for entry in value):
        return value
    return str(value).encode(errors="replace")
